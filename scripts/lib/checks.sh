# What the scripts/check-* scripts share. They run from the repository's root, as root.
#
# They pull no image. Stand-ins are made from Debian's packages, conda-forge's .NET and this
# machine's Rust. The Dockerfile compiles fleetcap, unless BINARIES names a directory that has it.
# shellcheck shell=bash

tools="$HOME/.cache/fleetcap-tests"
name="fleetcap-check-$$"
work=$(mktemp -d)
base=fleetcap-stand-in-debian:1
dotnet=fleetcap-stand-in-dotnet:1
compiler=fleetcap-stand-in-gcc:1

step() {
  echo "== $*"
}

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# wait_until WHAT COMMAND...
wait_until() {
  local what=$1 limit=$((SECONDS + 180))
  shift
  until "$@" >"$work/last" 2>&1; do
    ((SECONDS < limit)) || fail "gave up waiting until $what: $(tail -20 "$work/last")"
    sleep 0.5
  done
}

# holds FILTER COMMAND...: the command prints JSON, for which jq's filter is true.
holds() {
  local filter=$1 json
  shift
  json=$("$@") || true
  [[ -n $json ]] && jq -e "$filter" <<<"$json" >/dev/null && return
  echo "$filter is not true of: $json" >&2
  return 1
}

# Removes the containers and networks with this run's label, its images and its directory.
clean_up() {
  docker ps -aq --filter "label=$name" | xargs -r docker rm -fv >/dev/null
  docker network ls -q --filter "label=$name" | xargs -r docker network rm >/dev/null
  docker images --format '{{.Repository}}:{{.Tag}}' "$name*" | xargs -r docker rmi >/dev/null
  docker image prune -f --filter "label=$name" >/dev/null
  rm -rf "$work"
}

# bootstrap IMAGE PACKAGES. These stand-ins are slow to make, so they are kept between runs.
bootstrap() {
  ! docker image inspect "$1" &>/dev/null || return 0
  step "making $1 with debootstrap"
  debootstrap --variant=minbase --include="$2" bookworm "$work/root" >"$work/debootstrap.log" ||
    fail "debootstrap: $(tail "$work/debootstrap.log")"
  rm -rf "$work"/root/var/cache/apt/archives/*.deb
  find "$work/root/etc/systemd/system" \( -name 'redis*' -o -name 'prometheus*' -o -name 'apt-*' \) -delete
  tar -C "$work/root" -c . | docker import - "$1" >/dev/null
  rm -rf "$work/root"
}

make_dotnet_image() {
  ! docker image inspect $dotnet &>/dev/null || return 0
  step "making $dotnet"
  build "$dotnet" "$tools/dotnet/lib/dotnet" "FROM $base" 'COPY . /usr/share/dotnet' \
    'ENV PATH=/usr/share/dotnet:/usr/bin DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1' \
    'ENV DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE=true'
}

# build IMAGE DIRECTORY INSTRUCTION...
build() {
  printf '%s\n' "${@:3}" | docker build -q --network none -t "$1" -f - "$2" >/dev/null 2>"$work/last" ||
    fail "building $1: $(cat "$work/last")"
}

# derive IMAGE DIRECTORY PARENT INSTRUCTION...: for this run only.
derive() {
  build "$1" "$2" "FROM $3" "LABEL $name=" "${@:4}"
}

# Has the crates too, since the build has no network.
make_rust_image() {
  bootstrap $compiler gcc,libc6-dev
  local sysroot
  sysroot=$(rustc --print sysroot)
  mkdir -p "$work"/rust/{.cargo,usr/local}
  cp -a "$sysroot"/{bin,lib} "$work/rust/usr/local"
  cargo vendor -q --locked --respect-source-config "$work/rust/vendor" >/dev/null
  printf '[source]\ncrates-io.replace-with = "here"\nhere.directory = "/vendor"\n' >"$work/rust/.cargo/config.toml"
  derive "$RUST_IMAGE" "$work/rust" $compiler 'COPY . /'
}

# Builds FLEETCAP_IMAGE from the Dockerfile.
make_fleetcap_image() {
  scripts/install-test-tools deployment
  bootstrap $base ca-certificates,curl,tini,procps,systemd,dbus,redis-server,prometheus,libssl3
  export BASE_IMAGE=$base RUST_IMAGE=$name-rust FLEETCAP_IMAGE=$name-fleetcap:1 PREBUILT=${BINARIES:+/prebuilt}
  if [[ $PREBUILT ]]; then
    install -Ds -t "$work/bin" "$BINARIES"/fleetcap{,-worker}
    derive "$RUST_IMAGE" "$work/bin" $base "COPY . $PREBUILT"
  else
    make_rust_image
    step "compiling fleetcap in Docker; BINARIES=target/debug would skip this"
  fi
  docker build --network none -t "$FLEETCAP_IMAGE" --build-arg RUST_IMAGE --build-arg BASE_IMAGE \
    --build-arg PREBUILT . &>"$work/last" || fail "building the Dockerfile: $(tail -30 "$work/last")"
}

# Also exports the other variables that make docker-compose.yml use the stand-ins.
make_images() {
  make_fleetcap_image
  make_dotnet_image
  export DOTNET_SDK_IMAGE=$dotnet DOTNET_IMAGE=$dotnet SHOP_IMAGE=$name-shop REDIS_IMAGE=$base
}

# Each script defines `controller`, which prints the id of the controller's container.
fleetcap() {
  timeout 300 docker exec "$(controller)" fleetcap "$@" --json
}

# drill SELECTOR DURATION: starts a job that has APM off, and prints its id.
drill() {
  local job
  wait_until "the hosts answer" fleetcap apm status "$1" --check
  job=$(fleetcap capture apm-drill --on "$1" --for "$2" --detach --yes | jq -r .id)
  fleetcap wait "$job" --until recording &>"$work/last" || fail "the drill: $(cat "$work/last")"
  echo "$job"
}
