#!/usr/bin/env bash
# Take one detail at a time out of the 2019 method, on a CPU: seven settings, three seeds each, then tables and plots.
#
#     benchmark/experiments/ablation.sh
#
# Run again, it goes on from where it stopped. Variables: SEEDS (how many), BASE_MODEL, ADAM_MODEL, JUDGE and LABEL,
# RATINGS (a file), DATA and OUT (folders), and REWARD_FLAGS, PPO_FLAGS, ADAM_FLAGS and REPORT_FLAGS, which override
# those below.
. "$(dirname "$0")/../recipes/preamble.sh"

[ $# = 0 ] || refuse "this recipe takes no arguments; put flags in PPO_FLAGS"
: "${SEEDS:=3}" "${BASE_MODEL:=EleutherAI/pythia-14m}" "${ADAM_MODEL:=openai-community/gpt2}"
: "${JUDGE:=distilbert/distilbert-base-uncased-finetuned-sst-2-english}" "${LABEL:=POSITIVE}"
: "${RATINGS:=data/movie_reviews.tsv}" "${DATA:=data/quickstart}" "${OUT:=models/ablation}"
[ ! -s "$OUT/ablation.md" ] || grep -q '^One step of each Adam' "$OUT/ablation.md" ||
    refuse "$OUT/ablation.md is not this recipe's; move it"
task=(--base_model "$BASE_MODEL" --task.query_dataset "$DATA" --task.query_length 6 --task.no_keep_end
    --task.response_length 20 --task.temperature 1 --resume)
# β and the KL target are 2019's. The horizon shrinks with the run, so that β still has time to move.
ppo=("${task[@]}" --rewards.trained_model "$OUT/reward" --task.truncate_after 8 --eval_dataset '' --checkpoint_every 20
    --ppo.total_episodes 3200 --ppo.local_batch_size 32 --ppo.noptepochs 2 --ppo.lr 2.5e-5
    --rewards.adaptive_kl.horizon 320 ${PPO_FLAGS:-})

fit_reward() {
    todo "$1" || return 0
    "$PYTHON" "$scripts" reward "${task[@]}" --label_dataset "$DATA" --local_batch_size 32 \
        --lr 3e-4 --save_path "$@" --print_sample_output_freq 1000 ${REWARD_FLAGS:-}
}
each_seed() { # FLAG...
    local command
    command=$("$PYTHON" -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "$PYTHON" \
        "$scripts" policy "$@")
    "$PYTHON" "$root/benchmark/experiments/benchmark.py" --command "$command" --num-seeds "$SEEDS" --workers 1
}
sweep() { # NAME FLAG...
    each_seed "${ppo[@]}" --save_path "$OUT/$1/{seed}" --exp_name "$@"
    names+=("$1")
    for seed in $(seq "$SEEDS"); do policies+=("$OUT/$1/$seed"); done
}
one_batch() { # NAME FLAG...: the published model, batch and rate. One seed gives both Adams the same batch.
    each_seed --base_model "$ADAM_MODEL" --task.query_dataset "$DATA" --rewards.trained_model "$OUT/reward" \
        --task.query_length 64 --task.response_length 24 --task.temperature 0.7 --task.keep_end \
        --ppo.total_episodes 64 --ppo.noptepochs 2 --eval_dataset '' --save_path '' ${ADAM_FLAGS:-} --exp_name "$@"
}
plot() { # FILE NAME...
    "$PYTHON" "$root/benchmark/experiments/plot.py" "${@:2}" --smooth 5 --log objective/kl --output "$OUT/$1.png" --overwrite
}

if todo "$DATA"; then
    [ -e "$RATINGS" ] || "$PYTHON" "$root/benchmark/recipes/fetch_ratings.py" "$RATINGS"
    "$PYTHON" "$scripts" prepare "$RATINGS" --output_dir "$DATA"
fi
fit_reward "$OUT/reward"
fit_reward "$OUT/raw_reward" --no_normalize_before --no_normalize_after

names=() policies=()
sweep full_method
sweep torch_adam --no_use_tensorflow_adam
sweep no_reward_whitening --ppo.no_whiten_rewards
sweep no_truncation_or_penalty --task.truncate_token None --task.penalty_reward_value None
sweep fixed_beta --rewards.adaptive_kl.target None
sweep no_kl_penalty --rewards.kl_coef 0 --rewards.adaptive_kl.target None
sweep no_reward_normalisation --rewards.trained_model '' --rewards.trained_model "$OUT/raw_reward" \
    --task.penalty_reward_value -1
one_batch one_batch_tensorflow_adam
one_batch one_batch_torch_adam --no_use_tensorflow_adam

# Every policy is scored alike, by the normalised reward model, and judged by a classifier that none was trained on.
report=$OUT/report_on_${SEEDS}_seeds
if todo "$report/report.html"; then
    "$PYTHON" "$scripts" evaluate --models "$BASE_MODEL" "${policies[@]}" --against "$BASE_MODEL" --count 256 \
        --rewards.trained_model "$OUT/reward" --judge.reward_model "$JUDGE" --judge.label "$LABEL" --batch_size 32 \
        --output_dir "$report" ${REPORT_FLAGS:-} >/dev/null # its tables are too wide for a terminal
fi
plot ablation "${names[@]}"
plot kl_penalty full_method fixed_beta no_kl_penalty --metrics objective/{scores,variety,kl}
"$PYTHON" "$root/benchmark/experiments/ablation_report.py" "$report/report.json" | tee "$OUT/ablation.md"
