#!/usr/bin/env bash
# Learn to summarise at the published settings: data, SFT, reward model, PPO, report. Not yet run at full size.
#
#     benchmark/recipes/summarize.sh opt-1.3b      # or opt-2.7b, opt-6.7b, pythia-1b, pythia-2.8b, pythia-6.9b
#
# Variables: GPUS (8; 1 needs no launcher), SEED, BASE_MODEL, POSTS and COMPARISONS (sources for lmhp-prepare), DATA
# and OUT (folders), and SFT_FLAGS, REWARD_FLAGS, PPO_FLAGS and REPORT_FLAGS, which override those below.
. "$(dirname "$0")/preamble.sh"

# OPT takes the rates of Stiennon et al. They trained no 2.7B model, so it takes the geometric mean of its neighbours.
# Pythia takes those of Huang et al., whose sizes for a GPU of 80 GB serve both.
name=${1:-}
case $name in # the model; the rates of SFT, the reward model and PPO; PPO's batch, micro-batch and rollout batch
    opt-1.3b)    row="facebook/opt-1.3b               6.35e-5  1.5e-5  1.5e-5  512  16  64" ;;
    opt-2.7b)    row="facebook/opt-2.7b               4.24e-5  8.7e-6  1e-5    512  4   32" ;;
    opt-6.7b)    row="facebook/opt-6.7b               2.83e-5  5e-6    7e-6    256  1   2" ;;
    pythia-1b)   row="EleutherAI/pythia-1b-deduped    3e-6     3e-6    3e-6    512  16  64" ;;
    pythia-2.8b) row="EleutherAI/pythia-2.8b-deduped  3e-6     3e-6    3e-6    512  4   32" ;;
    pythia-6.9b) row="EleutherAI/pythia-6.9b-deduped  3e-6     3e-6    3e-6    512  1   2" ;;
    *) refuse "no such model; give opt-1.3b, opt-2.7b, opt-6.7b, pythia-1b, pythia-2.8b or pythia-6.9b" ;;
esac
read -r model sft_lr reward_lr ppo_lr ppo_batch micro rollout <<<"$row"
: "${GPUS:=8}" "${SEED:=44413}" "${BASE_MODEL:=$model}" "${DATA:=data/summarize/$name}" "${OUT:=models/$name-$SEED}"
: "${POSTS:=vwxyzjn/summarize_from_feedback_tldr_3_filtered}" "${COMPARISONS:=openai/summarize_from_feedback}"
[[ $GPUS =~ ^(1|2|4|8)$ ]] || refuse "GPUS is $GPUS; give 1, 2, 4 or 8"

launch=("$PYTHON") frozen=--no_deepspeed
if ((GPUS > 1)); then
    launch+=(-m accelerate.commands.launch --config_file "$root/deepspeed.yaml" --num_processes "$GPUS")
    frozen=--deepspeed
fi
prepare() { # SOURCE NAME
    if todo "$DATA/$2"; then
        "$PYTHON" "$scripts" prepare "$1" --output_dir "$DATA/$2" --tokenizer "$BASE_MODEL"
    fi
}
train() { # STAGE FLAG...
    "${launch[@]}" "$scripts/train_$1_accelerate.py" --task summarize --seed "$SEED" --save_path "$OUT/$1" --resume \
        "${@:2}"
}
batch() { # GLOBAL_BATCH MICRO_BATCH [PREFIX]: the flags that share it among the GPUs
    echo "--${3:-}local_batch_size $(($1 / GPUS)) --${3:-}gradient_accumulation_steps $(($1 / GPUS / $2))"
}

prepare "$POSTS" posts
prepare "$COMPARISONS" comparisons
if todo "$OUT/sft"; then
    train sft --base_model "$BASE_MODEL" --dataset "$DATA/posts" --lr "$sft_lr" $(batch 128 "$micro") ${SFT_FLAGS:-}
fi
if todo "$OUT/reward"; then
    news=
    if [ -d "$DATA/comparisons/news" ]; then news=$DATA/comparisons/news; fi
    train reward --base_model "$OUT/sft" --label_dataset "$DATA/comparisons" --transfer_dataset="$news" \
        --task.query_dataset "$DATA/posts" --lr "$reward_lr" $(batch 64 $(((micro + 1) / 2))) $frozen ${REWARD_FLAGS:-}
fi
if todo "$OUT/policy"; then
    if [[ $name == *-6.?b ]]; then frozen="--offload_reference --offload_reward"; fi # or it would not fit in 80 GB
    train policy --base_model "$OUT/sft" --rewards.trained_model "$OUT/reward" --task.query_dataset "$DATA/posts" \
        --ppo.lr "$ppo_lr" $(batch "$ppo_batch" "$micro" ppo.) --ppo.local_rollout_batch_size "$rollout" $frozen \
        ${PPO_FLAGS:-}
fi
for side in valid test; do
    if [ -d "$DATA/posts/$side" ] && todo "$OUT/$side/report.html"; then
        "$PYTHON" "$scripts" evaluate --task summarize --models "$OUT/sft" "$OUT/policy" \
            --rewards.trained_model "$OUT/reward" --eval_dataset "$DATA/posts/$side" --batch_size "$rollout" \
            --output_dir "$OUT/$side" ${REPORT_FLAGS:-}
    fi
done
