#!/bin/sh
# A program for Provider=command that starts nodes on spare hosts, over SSH:
#
#   NodeType=spare CPUs=32 Gres=gpu:4 MaxNodes=2 Provider=command Program=ssh-provider.sh ProviderOptions="host1 host2"
#
# spare1 is then on host1, and spare2 on host2. Each host needs batchyard, the conf files and the key at the same paths
# as the controller's host, or in the type's Image. SSH names another command to log in with.
set -eu

# Runs standard input on the host of a node, where `running` says whether its daemon is.
on_host_of() {
  node=$1
  host=$(echo "$BATCHYARD_PROVIDER_OPTIONS" | awk -v n="${node##*[!0-9]}" '{ print $n }')
  [ -n "$host" ] || { echo "ProviderOptions has no host for $node" >&2; return 3; }
  {
    echo "node=$node files=\${XDG_RUNTIME_DIR:-\$HOME}/.batchyard-$BATCHYARD_CLUSTER-$node"
    echo 'running() { pid=$(cat "$files.pid") && grep -qxzF "$node" "/proc/$pid/cmdline"; } 2>/dev/null'
    cat
  } | ${SSH:-ssh} -o BatchMode=yes -o ConnectTimeout=10 "$host" sh -e
}

case $1 in
launch)
  container=${BATCHYARD_IMAGE:+docker run --rm --network=host $BATCHYARD_RUN_OPTIONS $BATCHYARD_IMAGE}
  on_host_of "$BATCHYARD_NODE_NAME" <<END
{ ${BATCHYARD_INIT_COMMANDS:-:}
  ${BATCHYARD_SETUP_COMMANDS:-:}
} </dev/null >&2
nohup $container $BATCHYARD_SLURMD -D </dev/null >"\$files.log" 2>&1 &
echo \$! >"\$files.pid"
hostname
END
  ;;
list)
  number=0
  for _ in $BATCHYARD_PROVIDER_OPTIONS; do
    number=$((number + 1))
    # A host that does not answer has no node.
    echo 'if running; then echo "$node"; fi' | on_host_of "$BATCHYARD_NODE_PREFIX$number" || true
  done
  ;;
terminate)
  [ -n "$(echo "$BATCHYARD_PROVIDER_OPTIONS" | awk -v n="${BATCHYARD_NODE_NAME##*[!0-9]}" '{ print $n }')" ] || exit 0
  on_host_of "$BATCHYARD_NODE_NAME" <<'END'
if running; then kill "$pid"; fi
while running; do sleep 0.2; done
rm -f "$files.pid"
END
  ;;
esac
