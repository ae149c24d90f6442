#!/usr/bin/env bash
# PPO with the settings of DeepSpeed-Chat's step 3 for OPT-1.3B. Not yet run at full size.
#
#     benchmark/recipes/deepspeed_chat.sh SFT_MODEL REWARD_MODEL
#
# Variables: GPUS (1), QUERIES, PRETRAINING (a text to mix in; none by default), OUT (a folder), and PPO_FLAGS, which
# override those below. docs/details.md lists where this departs from DeepSpeed-Chat.
. "$(dirname "$0")/preamble.sh"

(($# == 2)) || refuse "two models are needed; give the one to tune, and then its reward model"
: "${GPUS:=1}" "${QUERIES:=Dahoas/rm-static}" "${OUT:=models/deepspeed_chat}"
[[ $GPUS =~ ^(1|2|4|8)$ ]] || refuse "GPUS is $GPUS; give 1, 2, 4 or 8"
launch=()
if ((GPUS > 1)); then
    launch=(-m accelerate.commands.launch --config_file "$root/deepspeed.yaml" --num_processes "$GPUS")
fi

if todo "$OUT/policy"; then
    "$PYTHON" ${launch[@]+"${launch[@]}"} "$scripts" policy --save_path "$OUT/policy" --resume \
        --base_model "$1" --rewards.trained_model "$2" --critic.separate --seed 1234 --dtype fp16 \
        --task.query_dataset "$QUERIES" --task.query_length 256 --task.response_length 256 --task.temperature 1 \
        --task.stop_at_eos --task.penalty_reward_value None --pretraining.dataset="${PRETRAINING:-}" \
        --rewards.kl_coef 0.1 --rewards.adaptive_kl.target None --rewards.clip 5 \
        --ppo.total_episodes 30000 --ppo.local_batch_size $((32 / GPUS)) --ppo.gradient_accumulation_steps $((8 / GPUS)) \
        --ppo.noptepochs 1 --ppo.no_whiten_rewards --ppo.no_whiten_advantages --ppo.vf_coef 1 \
        --no_use_tensorflow_adam --adam_beta2 0.95 --ppo.eps 1e-8 --ppo.lr 9.65e-6 --critic.lr 5e-6 \
        --scheduler cosine --warmup_steps 100 --max_grad_norm 1 --dropout None --ema_decay 0.992 ${PPO_FLAGS:-}
fi
