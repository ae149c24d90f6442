#!/usr/bin/env bash
# The replication's 7B experiment on eight GPUs of 40 GB: reward model, then PPO. Planned to fit, and not yet run.
#
#     benchmark/recipes/published_7b.sh
#
# It has the published flags, under ZeRO 3 in place of 2. Variables: GPUS (8), BASE_MODEL (Cerebras-GPT-6.7B; the other
# published one is tiiuae/falcon-7b), OUT (a folder), and REWARD_FLAGS and PPO_FLAGS, which override those below.
. "$(dirname "$0")/preamble.sh"

[ $# = 0 ] || refuse "this recipe takes no arguments; put flags in REWARD_FLAGS and PPO_FLAGS"
: "${GPUS:=8}" "${BASE_MODEL:=cerebras/Cerebras-GPT-6.7B}" "${OUT:=models/7b}"
[[ $GPUS =~ ^[1-9][0-9]*$ ]] || refuse "GPUS is $GPUS; give a number"
train() { # STAGE FLAG...
    todo "$OUT/$1" || return 0
    "$PYTHON" -m accelerate.commands.launch --config_file "$root/benchmark/configs/zero3.yaml" --num_processes "$GPUS" \
        "$scripts" "$1" --base_model "$BASE_MODEL" --no_use_tensorflow_adam --save_path "$OUT/$1" \
        --resume "${@:2}"
}

train reward --gradient_accumulation_steps 4 --local_rollout_batch_size 4 ${REWARD_FLAGS:-}
train policy --rewards.trained_model "$OUT/reward" --deepspeed --ppo.gradient_accumulation_steps 64 ${PPO_FLAGS:-}
