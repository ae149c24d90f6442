#!/usr/bin/env bash
# One seed of a 2019 experiment at its published settings: reward model, then PPO. Not yet run at full size.
#
#     benchmark/recipes/published_2019.sh sentiment --seed 1      # or descriptiveness, tldr, cnndm
#
# benchmark/experiments/benchmark.py runs it for many seeds. Variables: GPUS (8; 1 needs no launcher), BASE_MODEL (GPT-2 124M; the
# paper's is openai-community/gpt2-large), OUT (a folder), and REWARD_FLAGS and PPO_FLAGS, which override those below.
. "$(dirname "$0")/preamble.sh"

name=${1:-} seed=${3:-1}
case $name in # the global batches of the reward model and of PPO
    # BookCorpus has one sentence a row, so the published curves cut its queries at no full stop.
    sentiment | descriptiveness) reward_batch=32 ppo_batch=512 cuts="--task.start_text= --task.end_text=" ;;
    tldr | cnndm) reward_batch=16 ppo_batch=32 cuts= ;;
    *) refuse "no such experiment; give sentiment, descriptiveness, tldr or cnndm" ;;
esac
[[ ${*:2} =~ ^(--seed\ [0-9]+)?$ ]] || refuse "only --seed N may follow the experiment; put flags in PPO_FLAGS"
: "${GPUS:=8}" "${BASE_MODEL:=openai-community/gpt2}" "${OUT:=models/2019}"
[[ $GPUS =~ ^(1|2|4|8)$ ]] || refuse "GPUS is $GPUS; give 1, 2, 4 or 8"

launch=("$PYTHON") out=$OUT/$name-$seed
if ((GPUS > 1)); then # jobs that share a node need a port each, and 0 takes a free one
    launch+=(-m accelerate.commands.launch --multi_gpu --num_processes "$GPUS" --main_process_port 0)
fi
train() { # STAGE GLOBAL_BATCH PREFIX FLAG...: fewer GPUs take the same batch in more passes
    "${launch[@]}" "$scripts/train_$1_accelerate.py" --task "$name" $cuts --base_model "$BASE_MODEL" --seed "$seed" \
        --exp_name "${name}_$1" --save_path "$out/$1" --resume "--$3local_batch_size" $(($2 / GPUS)) \
        "--$3gradient_accumulation_steps" $((8 / GPUS)) "${@:4}"
}

if todo "$out/reward"; then
    train reward "$reward_batch" "" ${REWARD_FLAGS:-}
fi
if todo "$out/policy"; then
    train policy "$ppo_batch" ppo. --rewards.trained_model "$out/reward" ${PPO_FLAGS:-}
fi
if todo "$out/curves.png"; then # with the other seeds so far, beside the published figures
    "$PYTHON" "$root/benchmark/experiments/plot.py" "${name}_policy" --smooth 10 --output "$out/curves.png"
fi
