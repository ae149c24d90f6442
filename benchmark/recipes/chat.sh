#!/usr/bin/env bash
# A chat model on whole conversations: a reward model, PPO against it, and then a comparison with stock transformers.
#
#     benchmark/recipes/chat.sh SOURCE
#
# SOURCE holds pairs of dialogues, such as helpful-base/test.jsonl.gz of Anthropic's hh-rlhf. docs/results.md has a
# run on half of that. Variables: BASE_MODEL, DATA and OUT (folders), and REWARD_FLAGS and PPO_FLAGS.
. "$(dirname "$0")/preamble.sh"

(($# == 1)) || refuse "one source is needed; give a file of compared dialogues"
: "${BASE_MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${DATA:=data/chat}" "${OUT:=models/chat}"
task=(--task chat --base_model "$BASE_MODEL" --resume)

if todo "$DATA"; then
    "$PYTHON" "$scripts" prepare "$1" --output_dir "$DATA"
fi
if todo "$OUT/reward"; then
    "$PYTHON" "$scripts" reward "${task[@]}" --save_path "$OUT/reward" \
        --label_dataset "$DATA" --checkpoint_every 50 ${REWARD_FLAGS:-}
fi
if todo "$OUT/policy"; then
    "$PYTHON" "$scripts" policy "${task[@]}" --save_path "$OUT/policy" \
        --task.query_dataset "$DATA" --rewards.trained_model "$OUT/reward" \
        --ppo.total_episodes 320 --checkpoint_every 5 ${PPO_FLAGS:-}
fi
"$PYTHON" "$root/benchmark/checks/chat_stock.py" "$DATA" "$OUT"
