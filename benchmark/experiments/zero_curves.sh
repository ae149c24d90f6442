#!/usr/bin/env bash
# Does PPO learn the same under ZeRO? On two ranks: three seeds in plain data parallel, then the first at stages 2 and 3.
#
#     benchmark/experiments/zero_curves.sh
#
# Run again, it goes on from where it stopped. Variables: BASE_MODEL and REWARD_BASE, DTYPE, CONTROLS (more plain seeds,
# to place in the band too), SPAN (updates in a mean), RATINGS (a file), DATA and OUT (folders), and PPO_FLAGS, which
# override those below.
. "$(dirname "$0")/../recipes/preamble.sh"

[ $# = 0 ] || refuse "this recipe takes no arguments; put flags in PPO_FLAGS"
: "${BASE_MODEL:=distilbert/distilgpt2}" "${REWARD_BASE:=EleutherAI/pythia-14m}" "${DTYPE:=fp32}" "${SPAN:=3}"
: "${RATINGS:=data/movie_reviews.tsv}" "${DATA:=data/quickstart}" "${OUT:=models/zero_curves}"
[ ! -s "$OUT/band_$DTYPE.md" ] || ! grep -qv '^| ' "$OUT/band_$DTYPE.md" ||
    refuse "$OUT/band_$DTYPE.md is not this recipe's; move it"
"$root/benchmark/loopback.sh" true
task=(--task.query_dataset "$DATA" --task.query_length 6 --task.no_keep_end --task.response_length 20
    --task.temperature 1 --resume)

tune() { # NAME CONFIG SEED
    local name=$1_$DTYPE
    todo "$OUT/$name/$3" || return 0
    "$root/benchmark/loopback.sh" "$PYTHON" -m accelerate.commands.launch --config_file "$root/$2" --num_processes 2 \
        "$scripts" policy "${task[@]}" --base_model "$BASE_MODEL" --exp_name "$name" --seed "$3" \
        --dtype "$DTYPE" --save_path "$OUT/$name/$3" --rewards.trained_model "$OUT/reward" --task.truncate_after 8 \
        --eval_dataset '' --checkpoint_every 0 --print_sample_output_freq 60 --rewards.adaptive_kl.horizon 320 \
        --ppo.total_episodes 384 --ppo.local_batch_size 16 --ppo.noptepochs 2 --ppo.lr 1.5e-4 ${PPO_FLAGS:-}
}

if todo "$DATA"; then
    [ -e "$RATINGS" ] || "$PYTHON" "$root/benchmark/recipes/fetch_ratings.py" "$RATINGS"
    "$PYTHON" "$scripts" prepare "$RATINGS" --output_dir "$DATA"
fi
if todo "$OUT/reward"; then
    "$PYTHON" "$scripts" reward "${task[@]}" --base_model "$REWARD_BASE" --label_dataset "$DATA" \
        --local_batch_size 32 --lr 3e-4 --save_path "$OUT/reward" --print_sample_output_freq 1000
fi
# The ranks cannot reach the Hub.
"$PYTHON" -c 'import sys, transformers; transformers.pipeline("text-generation", sys.argv[1])' "$BASE_MODEL"
for seed in 1 2 3; do tune plain benchmark/configs/ddp.yaml "$seed"; done
tune zero2 deepspeed.yaml 1
tune zero3 benchmark/configs/zero3.yaml 1
for seed in ${CONTROLS:-}; do tune control benchmark/configs/ddp.yaml "$seed"; done
"$PYTHON" "$root/benchmark/experiments/within_band.py" --span "$SPAN" --band "$OUT/plain_$DTYPE"/? \
    --models "$OUT"/[zc]*"_$DTYPE"/* | tee "$OUT/band_$DTYPE.md"
