#!/usr/bin/env bash
# A chat model on whole conversations, with the defaults of --task chat: a reward model, PPO against it, and a report.
#
#     benchmark/recipes/chat.sh SOURCE
#
# SOURCE holds pairs of dialogues, such as helpful-base/test.jsonl.gz of Anthropic's hh-rlhf. Half of them train the
# reward model, and the other half a second one, which judges. Last, ids and scores are compared with stock
# transformers. Variables: SEED (PPO's), BASE_MODEL, DATA and OUT (folders), and REWARD_FLAGS, PPO_FLAGS and REPORT_FLAGS.
. "$(dirname "$0")/preamble.sh"

(($# == 1)) || refuse "one source is needed; give a file of compared dialogues"
: "${SEED:=1}" "${BASE_MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${DATA:=data/chat}" "${OUT:=models/chat}"
task=(--task chat --base_model "$BASE_MODEL" --task.query_dataset "$DATA" --resume)
fit_reward() { # NAME head|tail FLAG...
    todo "$OUT/$1" || return 0
    half=$(mktemp)
    trap 'rm -f "$half"' EXIT
    "$2" -n $(($(wc -l <"$DATA/train/comparisons.jsonl") / 16 * 8)) "$DATA/train/comparisons.jsonl" >"$half"
    "$PYTHON" "$scripts" reward "${task[@]}" --exp_name "chat_$1" --save_path "$OUT/$1" --label_dataset "$half" \
        --eval_dataset "$DATA" --checkpoint_every 50 "${@:3}" ${REWARD_FLAGS:-}
    rm "$half"
}

if todo "$DATA"; then
    "$PYTHON" "$scripts" prepare "$1" --output_dir "$DATA"
fi
fit_reward reward head
fit_reward judge tail --seed 2 --no_normalize_after
if todo "$OUT/policy"; then
    "$PYTHON" "$scripts" policy "${task[@]}" --seed "$SEED" --save_path "$OUT/policy" \
        --rewards.trained_model "$OUT/reward" --checkpoint_every 5 ${PPO_FLAGS:-}
fi
if todo "$OUT/report.html"; then
    "$PYTHON" "$scripts" evaluate --models "$BASE_MODEL" "$OUT/policy" --against "$BASE_MODEL" \
        --judge.reward_model "$OUT/judge" --output_dir "$OUT" ${REPORT_FLAGS:-}
fi
"$PYTHON" "$root/benchmark/checks/chat_stock.py" "$DATA" "$OUT"
