# shellcheck shell=bash
# Shared by the scripts in tools/, which source it from the repository's root.

# Of the tests' random cases. It is fixed, so that a commit always gets the same verdict.
export CUBINET_SEED=${CUBINET_SEED:-1}

say() { printf '==> %s\n' "$*"; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# parse_flags USAGE ARGUMENT...: sets `build` to yes or no.
# shellcheck disable=SC2034 # the caller reads it
parse_flags() {
  local usage=$1 word
  shift
  build=yes
  for word; do
    case $word in
    --no-build) build=no ;;
    -h | --help)
      printf '%s\n' "$usage"
      exit 0
      ;;
    *)
      printf 'unknown argument: %s\n%s\n' "$word" "$usage" >&2
      exit 2
      ;;
    esac
  done
}

has_command() { command -v "$1" >/dev/null; }

has_library() { has_command cc && [[ $(cc -print-file-name="$1") == /* ]]; }

has_package() {
  case $1 in
  gcc) has_command cc ;;
  g++) has_command c++ ;;
  libc6-dev) has_library crt1.o ;;
  libzstd-dev) has_library libzstd.a ;;
  libjansson-dev) has_library libjansson.a ;;
  libmd-dev) has_library libmd.so ;;
  libcmocka-dev) has_library libcmocka.so ;;
  qemu-user) has_command qemu-aarch64 ;;
  python3-pip) python3 -m pip --version >/dev/null 2>&1 ;;
  python3-venv) python3 -m ensurepip --version >/dev/null 2>&1 ;;
  *) has_command "$1" ;;
  esac
}

# install_packages DEBIAN_PACKAGE...: installs those that are missing.
install_packages() {
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  for package; do
    has_package "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  has_command apt-get || die "install these, or your system's equivalents: ${missing[*]}"
  if ((EUID != 0)); then
    has_command sudo || die "as root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing with apt-get: ${missing[*]}"
  "${apt[@]}" update || say "Some package lists could not be updated"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

install_python_tools() {
  install_packages python3-venv
  ! cmp -s tools/requirements.txt .deps/tools/requirements.txt || return 0
  say "Installing tools/requirements.txt into .deps/tools/"
  python3 -m venv .deps/tools
  .deps/tools/bin/pip install --quiet --disable-pip-version-check -r tools/requirements.txt
  cp tools/requirements.txt .deps/tools
}

# install_environment NAME REQUIREMENT...: in .deps/NAME/. uv shares the large wheels among them.
install_environment() {
  local uv=(.deps/tools/bin/uv --quiet --system-certs --cache-dir .deps/uv-cache)
  "${uv[@]}" venv --allow-existing --seed --python .deps/tools/bin/python ".deps/$1"
  UV_HTTP_TIMEOUT=300 "${uv[@]}" pip install --python ".deps/$1" "${@:2}"
}

has_nvrtc() { make --silent -f Makefile.cubin have-nvrtc 2>/dev/null; }

# Cubins from CUDA 13 need driver 580, so an older driver gets CUDA 12.9.
install_nvrtc() {
  local driver wheels=(nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96)
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true)
  if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then
    wheels=(nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79)
  fi
  install_packages python3-pip
  say "Installing NVIDIA's wheels into .deps/: ${wheels[*]}"
  python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target .deps \
    "${wheels[@]}"
  has_nvrtc || die "NVRTC does not load; if the variable NVRTC is set, correct or unset it"
}

# configure FOLDER CMAKE_OPTION...: keeps the rest of the folder's configuration, if it has one.
configure() {
  install_packages gcc g++ libc6-dev make cmake xxd zstd libzstd-dev libmd-dev libjansson-dev
  say "Building in $1/"
  cmake -S . -B "$@" --log-level=WARNING >/dev/null
  if ! has_nvrtc && ! cmake --build "$1" --target cubinet-kernels >/dev/null 2>&1; then
    install_nvrtc
    cmake -S . -B "$1" --log-level=WARNING >/dev/null
  fi
}

# build_targets FOLDER TARGET...
build_targets() {
  cmake --build "$1" --parallel "$(nproc)" --target "${@:2}" | { grep -v '^\[' || true; }
}

# The build that the functions below use.
folder=build

has_gpu() { [[ $("$folder/bin/cubinet" doctor --json) == *'"sm_count"'* ]]; }

# simulated CAPABILITY COMMAND...
simulated() {
  CUBINET_SIM_GPUS=$1 LD_LIBRARY_PATH=$PWD/$folder/sim${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "${@:2}"
}
