#!/usr/bin/env bash
# Check everything that needs a GPU, with no network. Not yet run on one.
#
#     benchmark/gpu_check.sh              # or some of its steps: tests zero2 zero3 1.3b 6.7b speed grpo dpo
#
# Each step writes OUT/<step>.log (OUT is runs/gpu_check), which starts with the card's name. A step that fails does not
# stop the others, and a rerun skips those that passed. The random models take 14 GB in the temporary folder.
# The races need the wheels of TRL 1.12.0 and 1.20.0 in PIP_FIND_LINKS. GRPO's and DPO's are on made-up text, unless
# DIALOGUES names the file that speed.py asks for.
. "$(dirname "$0")/recipes/preamble.sh"

known="tests zero2 zero3 1.3b 6.7b speed grpo dpo"
(($#)) || set -- $known
for step in "$@"; do
    [[ $step =~ ^(${known// /|})$ ]] || refuse "there is no such step; give any of $known"
done
card=$("$PYTHON" -c 'import torch; print(torch.cuda.get_device_name())' 2>/dev/null) ||
    refuse "torch finds no CUDA GPU; run this on a machine with one, after make setup there"
: "${OUT:=runs/gpu_check}"
mkdir -p "$OUT"
OUT=$(cd "$OUT" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1 WANDB_MODE=offline MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo

small_model() { [ -d "$scratch/model" ] || "$PYTHON" "$root/benchmark/random_model.py" distilbert/distilgpt2 "$scratch/model"; }
on_zero() {
    small_model && cd "$scratch" && "$PYTHON" -m accelerate.commands.launch --use_deepspeed --zero_stage "$1" \
        --num_processes 1 --main_process_ip 127.0.0.1 "$scripts" "$2" --base_model model \
        --dtype bf16 --checkpoint_every 0 "${@:3}"
}
policy_on_zero() {
    on_zero "$1" policy --deepspeed --rewards.trained_model= --task.query_dataset dummy --ppo.total_episodes 192 \
        --ppo.gradient_accumulation_steps 2 "${@:2}"
}
race() {
    small_model && "$PYTHON" "$root/benchmark/speed.py" --base_model "$scratch/model" --json "$OUT/$1.json" \
        --overwrite --dialogues "${DIALOGUES:-made-up}" "${@:2}"
}
run_step() {
    case $1 in
        tests) cd "$root" && TEST_DEVICE=cuda "$PYTHON" -m pytest -m '' tests/engine/test_{precision,memory}.py \
            tests/scripts/test_running.py tests/methods/test_{dpo,groups}.py ;;
        zero?) policy_on_zero "${1#zero}" --critic.separate --save_path "$1" ;;
        *b) "$PYTHON" "$root/benchmark/measure_memory.py" "$1-gpu" ;;
        speed) race speed ;;
        grpo) (policy_on_zero 2 --ppo.advantage grpo --save_path grpo) && race grpo --workloads grpo grpo_short ;;
        dpo) printf '{"prompt": " a b %s", "chosen": " c d", "rejected": " e"}\n' {a..z} >"$scratch/pairs.jsonl" &&
            (on_zero 2 dpo --label_dataset pairs.jsonl --save_path dpo) && race dpo --workloads dpo dpo_short ;;
    esac
}

failed=
for step in "$@"; do
    todo "$OUT/$step.log" || continue
    echo "$card: $step" | tee "$OUT/$step.failed.log"
    if (run_step "$step") 2>&1 | tee -a "$OUT/$step.failed.log"; then
        mv "$OUT/$step.failed.log" "$OUT/$step.log"
    else
        failed="$failed $step"
    fi
done
[ -z "$failed" ] || { echo "Failed on $card:$failed; see $OUT" >&2; exit 1; }
echo "Passed on $card: $*"
