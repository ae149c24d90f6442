#!/usr/bin/env bash
# Take one detail at a time out of the 2019 method, on a CPU: seven settings, three seeds each, a table and the plots.
#
#     make ablation
#
# It starts from the quickstart's data and reward model, which that command makes first. Run again, it goes on from
# where it stopped. Variables: SEEDS (how many), BASE_MODEL, DATA, REWARD and OUT (folders), and REWARD_FLAGS, PPO_FLAGS
# and REPORT_FLAGS, which override those below.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scripts=$root/lm_human_preference_details
[ -n "${PYTHON:-}" ] || PYTHON=$(command -v "$root/.venv/bin/python" || echo python3)
export THP_MEM_ALLOC_ENABLE=${THP_MEM_ALLOC_ENABLE:-1} # huge pages spare a CPU run many page faults
refuse() { echo "error: $1" >&2; exit 2; }
todo() { [ ! -e "$1" ] || { echo "Keeping $1, which is done; delete it to make it anew."; false; }; }

: "${SEEDS:=3}" "${BASE_MODEL:=distilbert/distilgpt2}" "${DATA:=data/quickstart}"
: "${REWARD:=models/quickstart/reward}" "${OUT:=models/ablation}"
[ -d "$DATA" ] && [ -d "$REWARD" ] || refuse "$DATA or $REWARD is missing; run make ablation, which makes them"
task=(--base_model "$BASE_MODEL" --task.query_dataset "$DATA" --task.query_length 6 --task.no_keep_end
    --task.response_length 20 --task.temperature 1 --resume)

# The quickstart's PPO at half its length, with 2019's β and KL target. The horizon shrinks with the run.
ppo=("${task[@]}" --rewards.trained_model "$REWARD" --task.truncate_after 8 --eval_dataset '' --checkpoint_every 10
    --ppo.total_episodes 640 --ppo.local_batch_size 32 --ppo.gradient_accumulation_steps 4 --ppo.noptepochs 2
    --ppo.lr 1.5e-4 --rewards.kl_coef 0.15 --rewards.adaptive_kl.target 6 --rewards.adaptive_kl.horizon 64
    ${PPO_FLAGS:-})

failed=()
sweep() {
    local name=$1 command
    shift
    command=$("$PYTHON" -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "$PYTHON" \
        "$scripts/train_policy_accelerate.py" "${ppo[@]}" --exp_name "ablation_$name" --save_path "$OUT/$name/{seed}" "$@")
    "$PYTHON" "$root/benchmark/benchmark.py" --command "$command" --num-seeds "$SEEDS" --workers 1 && return
    local status=$?
    [ $status = 1 ] || exit $status # only a failed run lets the other settings go on
    failed+=("$name")
}

sweep full
sweep torch_adam --no_use_tensorflow_adam
sweep no_reward_whitening --ppo.no_whiten_rewards
sweep no_truncation --task.truncate_token None --task.penalty_reward_value None
sweep fixed_beta --rewards.adaptive_kl.target None
sweep no_kl_penalty --rewards.kl_coef 0 --rewards.adaptive_kl.target None
if todo "$OUT/raw_reward"; then # as the Makefile trains the quickstart's, less both normalisations
    "$PYTHON" "$scripts/train_reward_accelerate.py" "${task[@]}" --label_dataset "$DATA" --labels.num_train 1600 \
        --local_batch_size 8 --print_sample_output_freq 200 --checkpoint_every 100 --local_rollout_batch_size 64 \
        --no_normalize_before --no_normalize_after --save_path "$OUT/raw_reward" ${REWARD_FLAGS:-}
fi
sweep no_normalisation --rewards.trained_model "$OUT/raw_reward"
[ ${#failed[@]} = 0 ] || { echo "error: runs of ${failed[*]} failed, as named above" >&2; exit 1; }
