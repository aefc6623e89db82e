# Starts and stops the single-node cluster of run-node, in new namespaces and cgroups. Source
# checks.sh first.
# shellcheck shell=bash disable=SC2154 # checks.sh sets name, tools and work.

node_directory=$work/node
node_pid=
node_cgroups=()
export PATH=$tools/helm/bin:$tools/cluster/bin:$PATH KUBECONFIG=$node_directory/kubeconfig

# run_in_node COMMAND...: runs COMMAND in the node's network and mount namespaces.
run_in_node() {
  nsenter --target "$node_pid" --net --mount --wd="$PWD" -- "$@"
}

kubectl() {
  run_in_node kubectl --cache-dir "$work/kubectl-cache" "$@"
}

helm() {
  KUBECACHEDIR=$work/kubectl-cache run_in_node helm "$@"
}

# The client of the node's containerd.
ctr() {
  run_in_node ctr --namespace k8s.io "$@"
}

# build_static_image IMAGE SOURCE_FILE: builds an image whose only file is the compiled C program.
build_static_image() {
  local program
  program=$(basename "$2" .c)
  mkdir "$work/$program"
  gcc -O1 -static -o "$work/$program/$program" "$2"
  derive "$1" "$work/$program" scratch "COPY $program /" "ENTRYPOINT [\"/$program\"]"
}

# import_images IMAGE...: copies images from Docker to the node.
import_images() {
  docker save "$@" | ctr images import - >/dev/null
}

# Creates one cgroup in each hierarchy. In cgroup v1 it is a child of this process's cgroup, whose
# limits therefore apply.
create_node_cgroups() {
  local target type options parent
  while read -r target type options; do
    parent=$target
    if [[ $type == cgroup ]]; then
      parent+=$(awk -F : -v options=",$options," '$2 && index(options, "," $2 ",") { print $3 }' /proc/self/cgroup)
    fi
    mkdir "$parent/$name"
    node_cgroups+=("$parent/$name")
    if [[ ,$options, == *,cpuset,* ]]; then
      cat "$parent/cpuset.cpus" >"$parent/$name/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$name/cpuset.mems"
    fi
  done < <(findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS)
}

start_cluster() {
  build_static_image "$name-pause:1" scripts/lib/pause.c
  create_node_cgroups
  mkdir "$node_directory"
  # The parent-death signals end the node even if this script is killed.
  # shellcheck disable=SC2016 # The inner shell expands these.
  CGROUPS=${node_cgroups[*]} setpriv --pdeathsig KILL unshare --pid --net --mount --uts --ipc --mount-proc --kill-child \
    sh -ec 'for cgroup in $CGROUPS; do echo $$ >"$cgroup/cgroup.procs"; done; exec unshare --cgroup "$@"' sh \
    scripts/lib/run-node "$node_directory" "$name-pause:1" &
  node_pid=$!
  wait_until "the kubelet has started" test -e "$node_directory/var/log/kubelet.log"
  import_images "$name-pause:1"
  kubectl wait --for create --timeout 3m node/node-1 >/dev/null
  kubectl wait --for condition=Ready --timeout 3m node/node-1 >/dev/null
}

stop_cluster() {
  if [[ $node_pid ]]; then
    { kill -KILL "$node_pid" && wait "$node_pid"; } 2>/dev/null || true
  fi
  ((${#node_cgroups[@]} == 0)) || wait_until "the node's cgroups are empty" remove_node_cgroups
}

# In an EXIT trap, `return` without a status would return the status of the script.
remove_node_cgroups() {
  local cgroup
  for cgroup in "${node_cgroups[@]}"; do
    [[ ! -e $cgroup ]] || find "$cgroup" -depth -type d -delete || return 1
  done
}

# Prints the recent logs of the servers and the containers, and the cluster's warnings.
print_cluster_state() {
  [[ $node_pid ]] || return 0
  find "$node_directory/var/log" -type f -name '*.log' -exec tail -v -n 10 {} + | cut -c -300
  kubectl get pods --all-namespaces --request-timeout 10s
  kubectl get events --all-namespaces --field-selector type=Warning --request-timeout 10s
}
