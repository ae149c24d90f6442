#!/usr/bin/env bash
# Tune GPT-2 to continue the openings of film reviews positively, with an off-the-shelf classifier as the reward.
#
#     benchmark/recipes/sentiment_classifier.sh
#
# Variables: SEED, BASE_MODEL, CLASSIFIER and its LABEL, RATINGS (a table for prepare_data.py, fetched if it is absent),
# DATA and OUT (folders), and PPO_FLAGS and REPORT_FLAGS, which override those below.
. "$(dirname "$0")/preamble.sh"

[ $# = 0 ] || refuse "this recipe takes no arguments; put flags in PPO_FLAGS"
: "${SEED:=1}" "${BASE_MODEL:=openai-community/gpt2}" "${LABEL:=POSITIVE}"
: "${CLASSIFIER:=distilbert/distilbert-base-uncased-finetuned-sst-2-english}"
: "${RATINGS:=data/movie_reviews.tsv}" "${DATA:=data/quickstart}" "${OUT:=models/sentiment_classifier}"
shared=(--seed "$SEED" --rewards.trained_model "$CLASSIFIER" --rewards.label "$LABEL")

if todo "$DATA"; then
    [ -e "$RATINGS" ] || "$PYTHON" "$root/benchmark/recipes/fetch_ratings.py" "$RATINGS"
    "$PYTHON" "$scripts" prepare "$RATINGS" --output_dir "$DATA"
fi
if todo "$OUT/policy"; then
    "$PYTHON" "$scripts" policy "${shared[@]}" --base_model "$BASE_MODEL" --save_path "$OUT/policy" \
        --task.query_dataset "$DATA" --task.query_length 6 --task.response_length 16 --task.temperature 1 \
        --task.truncate_token None --ppo.total_episodes 640 --ppo.local_batch_size 32 --ppo.noptepochs 2 \
        --ppo.gradient_accumulation_steps 2 --ppo.lr 1e-4 --rewards.kl_coef 0.3 --rewards.adaptive_kl.target None \
        --task.no_keep_end --resume ${PPO_FLAGS:-}
fi
if todo "$OUT/report.html"; then
    "$PYTHON" "$scripts" evaluate "${shared[@]}" --models "$BASE_MODEL" "$OUT/policy" --against "$BASE_MODEL" \
        --count 256 --batch_size 32 --output_dir "$OUT" ${REPORT_FLAGS:-}
fi
