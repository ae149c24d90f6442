#!/usr/bin/env bash
# Do the minimal files learn as the full trainers do? Each pair fits a reward model and a policy, with the same flags.
#
#     benchmark/checks/minimal_chain.sh
#
# Run `make data/quickstart` first. Variables: SEEDS, BASE_MODEL, DATA and OUT (folders).
. "$(dirname "$(readlink -f "$0")")/../recipes/preamble.sh"

[ $# = 0 ] || refuse "this check takes no arguments; see --help for its variables"
: "${SEEDS:=1 2 3}" "${BASE_MODEL:=EleutherAI/pythia-14m}" "${DATA:=data/quickstart}" "${OUT:=models/minimal_chain}"
[ -d "$DATA" ] || refuse "there is no $DATA; run make data/quickstart"
task=(--task.query_dataset "$DATA" --task.query_length 6 --task.no_keep_end --task.response_length 20 --task.temperature 1)

train() { # SCRIPT FOLDER FLAG...
    todo "$2" || return 0
    "$PYTHON" "$scripts/$1" "${task[@]}" --base_model "$BASE_MODEL" --seed "$seed" --save_path "${@:2}"
}
chain() { # NAME REWARD_SCRIPT PPO_SCRIPT [FLAG...]: the flags are for both
    train "$2" "$OUT/$1_$seed/reward" --label_dataset "$DATA" --local_batch_size 32 --lr 3e-4 \
        --local_rollout_batch_size 64 "${@:4}"
    train "$3" "$OUT/$1_$seed/policy" --rewards.trained_model "$OUT/$1_$seed/reward" --task.truncate_token None \
        --ppo.total_episodes 1280 --ppo.local_batch_size 32 --ppo.noptepochs 2 --ppo.lr 2.5e-5 "${@:4}"
    policies+=("$OUT/$1_$seed/policy")
}

policies=()
for seed in $SEEDS; do
    chain minimal minimal/reward.py minimal/ppo.py
    chain full train_reward_accelerate.py train_policy_accelerate.py --print_sample_output_freq 1000
done
# One reward model scores them all, and a classifier that none was trained on judges them.
"$PYTHON" "$scripts/evaluate_policy.py" "${task[@]}" --models "$BASE_MODEL" "${policies[@]}" --against "$BASE_MODEL" \
    --rewards.trained_model "${policies[1]%policy}reward" --count 256 --batch_size 32 --output_dir "$OUT/report" --overwrite \
    --judge.reward_model distilbert/distilbert-base-uncased-finetuned-sst-2-english --judge.label POSITIVE
