#!/usr/bin/env bash
# Check everything that needs a GPU, on random weights and with no network. Without a GPU, it runs at tiny sizes.
#
#     benchmark/loopback.sh benchmark/gpu_check.sh [STEP...]
#
# The steps, most telling first: zero2 zero3 1.3b 6.7b tests optimum resume sampling qlora speed grpo dpo. Each has
# under ten minutes. One that fails does not stop the others, and a rerun skips those that passed. Their figures go to
# OUT/results.txt (OUT is runs/gpu_check), and all else to OUT/log.txt. The models take 15 GB in the temporary folder.
# The races run REPEATS (3) times, and need the wheels of TRL 1.12.0 and 1.20.0 in PIP_FIND_LINKS. GRPO's and DPO's
# are on made-up text, unless DIALOGUES names the file that speed.py asks for.
. "$(dirname "$0")/recipes/preamble.sh"

known="zero2 zero3 1.3b 6.7b tests optimum resume sampling qlora speed grpo dpo"
(($#)) || set -- $known
for step in "$@"; do
    [[ $step =~ ^(${known// /|})$ ]] || refuse "there is no such step; give any of $known"
done
machine=$("$PYTHON" -c 'import torch
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU, at tiny sizes", "with torch", torch.__version__)')
: "${OUT:=runs/gpu_check}"
mkdir -p "$OUT"
results=$OUT/results.txt log=$OUT/log.txt
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHON root scripts scratch
export HF_HUB_OFFLINE=1 WANDB_MODE=offline MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
if [[ $machine == CPU* ]]; then
    export tiny=$scratch/tiny.json TEST_DEVICE=cpu
    echo '{"model_type": "gpt2", "n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 320}' >"$tiny"
else
    export tiny='' TEST_DEVICE=cuda
fi

model() { # SHAPE: prints its folder
    local folder=$scratch/$(basename "${tiny:-$1}").model
    [ -d "$folder" ] || "$PYTHON" "$root/benchmark/random_model.py" "${tiny:-$1}" "$folder" >&2
    echo "$folder"
}
on_zero() { # STAGE TRAINER FLAG...
    cd "$(mktemp -d "$scratch/XXXX")"
    printf '{"prompt": " a b %s", "chosen": " c d", "rejected": " e"}\n' {a..z} >pairs.jsonl
    "$PYTHON" -m accelerate.commands.launch --use_deepspeed --zero_stage "$1" --num_processes 1 --main_process_ip \
        127.0.0.1 "$scripts" "$2" --base_model "$(model distilbert/distilgpt2)" --dtype bf16 --checkpoint_every 0 "${@:3}" >&2
    if grep -E 'NaN|Infinity|null' runs/*/metrics.jsonl; then return 1; fi
    echo "$2 in bf16 under ZeRO $1: all metrics are finite"
}
policy_on_zero() { # STAGE FLAG...
    on_zero "$1" policy --deepspeed --rewards.trained_model= --task.query_dataset dummy --ppo.total_episodes 192 \
        --ppo.gradient_accumulation_steps 2 "${@:2}"
    head -1 runs/*/metrics.jsonl | grep -o '"objective/kl": 0.0,'
}
on_gpu() { [ "$tiny" ] || echo "$@"; } # at tiny sizes, these would repeat another's path
memory() { "$PYTHON" "$root/benchmark/measure_memory.py" ${tiny:+--shape "$tiny"} "$@"; }
tests() { # PATTERN FILE...; `make test` has run them on a CPU, where it is enough to find them
    cd "$root/tests"
    "$PYTHON" -m pytest -m '' -q -rfEP --tb=short -k "$@" $([ "$tiny" ] && echo --collect-only || echo --numprocesses logical --maxprocesses 12) |
        tee -a /dev/stderr | grep -E '^(FAILED|ERROR)|best gain at|^[0-9].* in [0-9.]+s'
}
race() { # WORKLOAD...
    "$PYTHON" "$root/benchmark/speed.py" --base_model "$(model distilbert/distilgpt2)" --repeats "${REPEATS:-3}" \
        --dialogues "${DIALOGUES:-made-up}" --whole_batch --workloads "$@"
}
run_step() {
    local methods="methods/test_dpo.py methods/test_groups.py scripts/test_running.py"
    case $1 in
        zero?) policy_on_zero "${1#zero}" --critic.separate ;;
        1.3b) memory 1.3b-gpu $(on_gpu 1.5b-fp32) ;;
        6.7b) memory 6.7b-gpu ;;
        tests) tests "not resumed_run" engine/test_{precision,memory,decoding,quantising}.py $methods ;;
        optimum) tests bf16 methods/test_optimum.py ;;
        resume) tests resumed_run $methods ;;
        sampling) "$PYTHON" "$root/benchmark/sampling.py" --base_model "$(model Qwen/Qwen2.5-1.5B)" \
            ${tiny:+--batches 2 --length 4 --sides ours generate generate_batch} ;;
        qlora) memory 7b-qlora $(on_gpu 7b-lora) ;;
        speed) race summaries $(on_gpu short reward) ;;
        grpo) (policy_on_zero 2 --ppo.advantage grpo) && race grpo ;;
        dpo) (on_zero 2 dpo --label_dataset pairs.jsonl) && race dpo ;;
    esac
}
export -f model on_gpu on_zero policy_on_zero memory tests race run_step

failed=
for step in "$@"; do
    if grep -qsF "$step passed on $machine" "$results"; then
        echo "Keeping $step, which has passed; delete $results to run it anew."
        continue
    fi
    echo "==== $step" | tee -a "$results" "$log"
    SECONDS=0 verdict=passed
    timeout 570 bash -euo pipefail -c 'run_step "$0"' "$step" 2>>"$log" | tee -a "$results" ||
        verdict=FAILED failed="$failed $step"
    echo "$step $verdict on $machine, in $SECONDS s" | tee -a "$results"
done
[ -z "$failed" ] || { echo "Failed:$failed; see $log" >&2; exit 1; }
