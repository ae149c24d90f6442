#!/usr/bin/env bash
# Learn to summarise at the published settings: data, SFT, reward model, PPO, report. Not yet run at full size.
#
#     benchmark/recipes/summarize.sh opt-1.3b      # or opt-2.7b, opt-6.7b, pythia-1b, pythia-2.8b, pythia-6.9b
#
# Variables: GPUS (8), GPU_GIB (80), HOST_GIB (this machine's), SEED, BASE_MODEL, POSTS and COMPARISONS (sources for
# lmhp-prepare), DATA and OUT (folders), and SFT_FLAGS, REWARD_FLAGS, PPO_FLAGS and REPORT_FLAGS, which override those
# below. lmhp-plan chooses the launch and the sizes of passes, and says first what memory and disk each stage needs.
. "$(dirname "$0")/preamble.sh"

# OPT takes the rates of Stiennon et al. They trained no 2.7B model, so it takes the geometric mean of its neighbours.
# Pythia takes those of Huang et al.
name=${1:-}
case $name in # the model; the rates of SFT, the reward model and PPO; PPO's batch
    opt-1.3b)    row="facebook/opt-1.3b               6.35e-5  1.5e-5  1.5e-5  512" ;;
    opt-2.7b)    row="facebook/opt-2.7b               4.24e-5  8.7e-6  1e-5    512" ;;
    opt-6.7b)    row="facebook/opt-6.7b               2.83e-5  5e-6    7e-6    256" ;;
    pythia-1b)   row="EleutherAI/pythia-1b-deduped    3e-6     3e-6    3e-6    512" ;;
    pythia-2.8b) row="EleutherAI/pythia-2.8b-deduped  3e-6     3e-6    3e-6    512" ;;
    pythia-6.9b) row="EleutherAI/pythia-6.9b-deduped  3e-6     3e-6    3e-6    512" ;;
    *) refuse "no such model; give opt-1.3b, opt-2.7b, opt-6.7b, pythia-1b, pythia-2.8b or pythia-6.9b" ;;
esac
read -r model sft_lr reward_lr ppo_lr ppo_batch <<<"$row"
: "${GPUS:=8}" "${SEED:=44413}" "${BASE_MODEL:=$model}" "${DATA:=data/summarize/$name}" "${OUT:=models/$name-$SEED}"
: "${POSTS:=vwxyzjn/summarize_from_feedback_tldr_3_filtered}" "${COMPARISONS:=openai/summarize_from_feedback}"
[[ $GPUS =~ ^(1|2|4|8)$ ]] || refuse "GPUS is $GPUS; give 1, 2, 4 or 8"

sft="--lr $sft_lr --local_batch_size $((128 / GPUS))"
reward="--lr $reward_lr --local_batch_size $((64 / GPUS))"
policy="--ppo.lr $ppo_lr --ppo.local_batch_size $((ppo_batch / GPUS))"
plan() { # STAGE FLAG...
    [ -e "$OUT/$1" ] || "$PYTHON" "$root/benchmark/recipes/planned.py" --trainer "$1" --gpus "$GPUS" --task summarize \
        --gpu_gib "${GPU_GIB:-80}" ${HOST_GIB:+--host_gib "$HOST_GIB"} --base_model "$BASE_MODEL" "${@:2}"
}
sft_plan=$(plan sft $sft --gradient_accumulation_steps 1 ${SFT_FLAGS:-})
reward_plan=$(plan reward $reward --gradient_accumulation_steps 1 ${REWARD_FLAGS:-})
policy_plan=$(plan policy $policy --ppo.gradient_accumulation_steps 1 --rewards.trained_model= ${PPO_FLAGS:-})

prepare() { # SOURCE NAME
    if todo "$DATA/$2"; then
        "$PYTHON" "$scripts" prepare "$1" --output_dir "$DATA/$2" --tokenizer "$BASE_MODEL"
    fi
}
train() { # STAGE PLAN FLAG...
    todo "$OUT/$1" || return 0
    { read -r launch && read -r sizes; } <<<"$2"
    "$PYTHON" ${launch:+-m accelerate.commands.launch $launch} "$scripts" "$1" --task summarize --seed "$SEED" \
        --exp_name "${name}_$1" --save_path "$OUT/$1" --resume $sizes "${@:3}"
}

prepare "$POSTS" posts
prepare "$COMPARISONS" comparisons
news=
if [ -d "$DATA/comparisons/news" ]; then news=$DATA/comparisons/news; fi
train sft "$sft_plan" --base_model "$BASE_MODEL" --dataset "$DATA/posts" $sft ${SFT_FLAGS:-}
train reward "$reward_plan" --base_model "$OUT/sft" --label_dataset "$DATA/comparisons" --transfer_dataset="$news" \
    --task.query_dataset "$DATA/posts" $reward ${REWARD_FLAGS:-}
train policy "$policy_plan" --base_model "$OUT/sft" --rewards.trained_model "$OUT/reward" \
    --task.query_dataset "$DATA/posts" $policy ${PPO_FLAGS:-}
for side in valid test; do
    if [ -d "$DATA/posts/$side" ] && todo "$OUT/$side/report.html"; then
        "$PYTHON" "$scripts" evaluate --task summarize --models "$OUT/sft" "$OUT/policy" \
            --rewards.trained_model "$OUT/reward" --eval_dataset "$DATA/posts/$side" --batch_size 8 \
            --output_dir "$OUT/$side" ${REPORT_FLAGS:-}
    fi
done
