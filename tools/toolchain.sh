# shellcheck shell=bash
# The compilers of the packages, for cmake/toolchain.cmake. Source it after tools/setup.sh.

# install_toolchain x86_64|aarch64: conda-forge's GCC and glibc 2.28, and Debian's static libraries.
install_toolchain() {
  local prefix=$PWD/.deps/toolchain-$1 conda debian
  case $1 in
  x86_64) conda=linux-64 debian=amd64 ;;
  aarch64) conda=linux-aarch64 debian=arm64 ;;
  *) die "the architecture is \"$1\"; accepted: x86_64, aarch64" ;;
  esac
  [[ ! -d $prefix/static ]] || return 0
  has_command micromamba || die "the compilers come from conda-forge; install micromamba"
  say "Installing a compiler for $1 and glibc 2.28 into .deps/"
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    "gxx_impl_$conda=14" "sysroot_$conda=2.28"
  # These would give every binary a run path into the prefix.
  rm "$prefix"/lib/gcc/*/*/specs

  local apt=(apt-get -qq -o APT::Architecture="$debian" -o APT::Architectures="$debian"
    -o Dir::State::Lists="$prefix/apt/lists" -o Dir::Cache="$prefix/apt" -o APT::Sandbox::User="$(id -un)")
  mkdir -p "$prefix"/apt/{lists/partial,static/lib}
  (
    cd "$prefix/apt" || exit
    "${apt[@]}" update
    "${apt[@]}" download lib{zstd,jansson,md}-dev
    for package in *.deb; do dpkg --extract "$package" .; done
    mv usr/lib/*/*.a static/lib
    mv usr/include static
    mv static ..
  )
}
