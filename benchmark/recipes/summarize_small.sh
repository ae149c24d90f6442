#!/usr/bin/env bash
# Learn to summarise on a CPU, from one file of OpenAI's comparisons: data, SFT, reward model, PPO, report.
#
#     benchmark/recipes/summarize_small.sh batch13.json [SAMPLES]
#
# SAMPLES is a folder of posts with their authors' summaries, and of further posts for PPO (see tldr_posts.py --help).
# Without it, the compared posts serve for both, and the chosen summaries stand in for people's. Posts are cut to 128
# tokens. A second, smaller reward model is the judge. Variables: SEED, BASE_MODEL, JUDGE_MODEL, DATA and OUT (folders),
# and SFT_FLAGS, REWARD_FLAGS, PPO_FLAGS and REPORT_FLAGS, which override those below.
. "$(dirname "$0")/preamble.sh"

(($# == 1 || $# == 2)) || refuse "the comparisons are missing; give one file or folder of them"
: "${SEED:=1}" "${BASE_MODEL:=EleutherAI/pythia-70m}" "${JUDGE_MODEL:=EleutherAI/pythia-14m}"
: "${DATA:=data/summarize_small}" "${OUT:=models/summarize_small}"
posts=$DATA${2:+_posts} prompts=$DATA${2:+_prompts}
task=(--task summarize --task.query_length 128 --task.response_length 56 --seed "$SEED")
steps=(--local_batch_size 8 --gradient_accumulation_steps 2)
fit_reward() {
    "$PYTHON" "$scripts" reward "${task[@]}" "${steps[@]}" --label_dataset "$DATA" \
        --task.query_dataset "$posts" --resume "$@" ${REWARD_FLAGS:-}
}

if todo "$DATA"; then
    "$PYTHON" "$scripts" prepare "$1" --output_dir "$DATA" --test_fraction 0.2 \
        --tokenizer "$BASE_MODEL" --query_length 128 --article_length 128
fi
if (($# == 2)) && todo "$prompts"; then
    trap 'rm -rf "$rows"' EXIT
    rows=$(mktemp -d)
    "$PYTHON" "$root/benchmark/recipes/tldr_posts.py" "$2" "$rows" --tokenizer "$BASE_MODEL" --query_length 128
    [ -e "$posts" ] || "$PYTHON" "$scripts" prepare "$rows/references.jsonl" --output_dir "$posts" --test_fraction 0.2
    "$PYTHON" "$scripts" prepare "$rows/prompts.jsonl" --output_dir "$prompts"
fi
if todo "$OUT/sft"; then
    "$PYTHON" "$scripts" sft "${task[@]}" "${steps[@]}" --base_model "$BASE_MODEL" \
        --dataset "$posts" --lr 1e-4 --local_eval_samples 32 --resume --save_path "$OUT/sft" ${SFT_FLAGS:-}
fi
if todo "$OUT/reward"; then
    fit_reward --base_model "$OUT/sft" --lr 2e-5 --save_path "$OUT/reward"
fi
if todo "$OUT/judge"; then
    fit_reward --base_model "$JUDGE_MODEL" --lr 5e-5 --no_normalize_after --exp_name judge --save_path "$OUT/judge"
fi
if todo "$OUT/policy"; then
    "$PYTHON" "$scripts" policy "${task[@]}" --base_model "$OUT/sft" --task.query_dataset "$prompts" \
        --rewards.trained_model "$OUT/reward" --save_path "$OUT/policy" --print_sample_output_freq 12 \
        --ppo.total_episodes 1152 --ppo.local_batch_size 32 --ppo.nminibatches 2 --ppo.gradient_accumulation_steps 2 \
        --ppo.noptepochs 1 --ppo.lr 6e-6 --ppo.lam 1 --critic.no_separate --critic.lr 1e-5 --local_eval_samples 32 \
        --checkpoint_every 12 --resume ${PPO_FLAGS:-}
fi
if todo "$OUT/report.html"; then
    "$PYTHON" "$scripts" evaluate "${task[@]}" --models "$OUT/sft" "$OUT/policy" --eval_dataset "$posts" \
        --rewards.trained_model "$OUT/reward" --judge.reward_model "$OUT/judge" --against references "$OUT/sft" \
        --sample_temperature None --batch_size 32 --output_dir "$OUT" ${REPORT_FLAGS:-}
fi
