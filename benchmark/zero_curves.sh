#!/usr/bin/env bash
# Does PPO learn the same under ZeRO? On two ranks: three seeds in plain data parallel, then the first at stages 2 and 3.
#
#     benchmark/zero_curves.sh
#
# Run again, it goes on from where it stopped. Variables: BASE_MODEL, RATINGS (a file), DATA and OUT (folders), and
# REWARD_FLAGS and PPO_FLAGS, which override those below.
set -euo pipefail
case ${1:-} in -h | --help) exec sed -n '/^set -/q; s/^#$//p; s/^# //p' "$0" ;; esac
root=$(cd "$(dirname "$0")/.." && pwd)
scripts=$root/lm_human_preference_details
[ -n "${PYTHON:-}" ] || PYTHON=$(command -v "$root/.venv/bin/python" || echo python3)
export THP_MEM_ALLOC_ENABLE=${THP_MEM_ALLOC_ENABLE:-1} # huge pages spare a CPU run many page faults
refuse() { echo "error: $1" >&2; exit 2; }
todo() { [ ! -e "$1" ] || { echo "Keeping $1, which is done; delete it to make it anew."; false; }; }

[ $# = 0 ] || refuse "this recipe takes no arguments; put flags in PPO_FLAGS"
: "${BASE_MODEL:=EleutherAI/pythia-14m}" "${RATINGS:=data/movie_reviews.tsv}" "${DATA:=data/quickstart}"
: "${OUT:=models/zero_curves}"
"$root/benchmark/loopback.sh" true
task=(--base_model "$BASE_MODEL" --task.query_dataset "$DATA" --task.query_length 6 --task.no_keep_end
    --task.response_length 20 --task.temperature 1 --resume)

tune() { # NAME CONFIG SEED DTYPE: the ablation's full method, made shorter
    todo "$OUT/$1/$3" || return 0
    "$root/benchmark/loopback.sh" "$PYTHON" -m accelerate.commands.launch --config_file "$root/$2" --num_processes 2 \
        "$scripts/train_policy_accelerate.py" "${task[@]}" --exp_name "$1" --seed "$3" --dtype "$4" \
        --save_path "$OUT/$1/$3" --rewards.trained_model "$OUT/reward" --task.truncate_after 8 --eval_dataset '' \
        --ppo.total_episodes 1920 --ppo.local_batch_size 16 --ppo.noptepochs 2 --ppo.lr 2.5e-5 \
        --rewards.adaptive_kl.horizon 320 --print_sample_output_freq 60 ${PPO_FLAGS:-}
}

if todo "$DATA"; then
    [ -e "$RATINGS" ] || "$PYTHON" "$root/benchmark/fetch_ratings.py" "$RATINGS"
    "$PYTHON" "$scripts/prepare_data.py" "$RATINGS" --output_dir "$DATA"
fi
if todo "$OUT/reward"; then # in one process, which can download the model
    "$PYTHON" "$scripts/train_reward_accelerate.py" "${task[@]}" --label_dataset "$DATA" --local_batch_size 32 \
        --lr 3e-4 --save_path "$OUT/reward" --print_sample_output_freq 1000 ${REWARD_FLAGS:-}
fi
for dtype in fp32 bf16; do
    for seed in 1 2 3; do tune "plain_$dtype" benchmark/ddp.yaml "$seed" "$dtype"; done
    tune "zero2_$dtype" deepspeed.yaml 1 "$dtype"
    tune "zero3_$dtype" benchmark/zero3.yaml 1 "$dtype"
done
for seed in 4 5; do tune control_fp32 benchmark/ddp.yaml "$seed" fp32; done # how often chance alone leaves the band
for dtype in fp32 bf16; do
    "$PYTHON" "$root/benchmark/within_band.py" --band "$OUT/plain_$dtype"/? --models "$OUT"/[zc]*"_$dtype"/?
    echo
done | tee "$OUT/band.md"
