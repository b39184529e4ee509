#!/bin/bash
# Serves a model with Moorage's scheduler, answers a batch of prompts, and profiles the server.
# From the top of the checkout, with vLLM and Moorage on the PATH:
#   sbatch --gpus=1 examples/llm/serve.sh MODEL [vLLM's flags]
# From the environment:
#   PROMPTS      a file with a prompt on each line; by default, a few of ask.py's own
#   MAX_TOKENS   the longest answer
#   SCHEDULER    set it empty for vLLM's own, which keeps no record
#SBATCH --time=60
set -euo pipefail

model=${1:?name a model: sbatch examples/llm/serve.sh MODEL [flags]}
shift
scheduler=${SCHEDULER-moorage.llm.Scheduler}
out=llm-$SLURM_JOB_ID
ask=(python examples/llm/ask.py ${PROMPTS:+"--prompts=$PROMPTS"})
# Before the model loads, which can take minutes.
"${ask[@]}" --check
mkdir -p "$out"

# Nothing listens beyond this node, and the node's other users have no key to the model.
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1
VLLM_API_KEY=$(python -c 'import secrets; print(secrets.token_hex())')
export VLLM_API_KEY
port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

# Without a timeout, vLLM kills its engine as it stops, and logs that as an error.
MOORAGE_LLM_RECORD=$out/record.jsonl.gz vllm serve "$model" --host 127.0.0.1 --port "$port" \
    --shutdown-timeout 10 ${scheduler:+--scheduler-cls "$scheduler"} "$@" >>"$out/server.log" 2>&1 &
server=$!
client=

stop() {
    kill $client "$server" 2>/dev/null || true
    wait
}
trap stop EXIT
trap 'exit 143' TERM
trap 'exit 130' INT

echo "starting $model; its log is $out/server.log"
"${ask[@]}" --url="http://127.0.0.1:$port" --server-pid="$server" --out="$out" \
    ${MAX_TOKENS:+"--max-tokens=$MAX_TOKENS"} &
client=$!
# A trap can interrupt `wait`, but not a command in the foreground.
if ! wait "$client"; then
    client=
    # vLLM's last line seldom has the cause; its first error does.
    grep -m3 -E '[a-z](Error|Exception): |: error: ' "$out/server.log" >&2 || true
    echo "failed; see $out/server.log" >&2
    exit 1
fi
trap - EXIT
client=
stop

if [[ $scheduler ]]; then
    moorage llm profile "$out"/record*.jsonl.gz --report "$out/profile.html"
fi
