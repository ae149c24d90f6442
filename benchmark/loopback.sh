#!/usr/bin/env bash
# Run a command in a network of its own, in which only loopback exists.
#
#     benchmark/loopback.sh accelerate launch --config_file deepspeed.yaml --num_processes 2 SCRIPT ...
#
# torch's rendezvous listens on every interface and looks up the host's name, whatever address it is given. In here,
# neither reaches another machine, and every port is free. Download models first. It needs Linux, unshare and ip.
. "$(dirname "$0")/recipes/preamble.sh"

(($#)) || refuse "there is nothing to run; give a command"
export PATH=$PATH:/usr/sbin:/sbin MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo MAX_JOBS=1
export HF_HUB_OFFLINE=1 WANDB_MODE=offline
unshare --map-root-user --net ip link set lo up 2>/dev/null ||
    refuse "cannot make a network namespace; install util-linux and iproute2, and allow user namespaces"
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
