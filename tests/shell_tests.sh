# shellcheck shell=bash

# fails_saying WORDS COMMAND...
fails_saying() {
  local said
  if said=$("${@:2}" 2>&1); then false; fi
  [[ $said == *"$1"* && $said != *Traceback* ]]
}

# Runs every function whose name starts with test_, each in a subshell that stops at an error.
run_tests() {
  local name output passed=0 failed=0 status
  for name in $(compgen -A function test_); do
    set +e
    output=$(
      set -ex
      { "$name"; } 2>&1
    ) 2>/dev/null
    status=$?
    set -e
    if ((status == 0)); then
      echo "passed  ${name#test_}"
      passed=$((passed + 1))
    else
      printf 'failed  %s\n%s\n' "${name#test_}" "$(tail -n 15 <<<"$output")"
      failed=$((failed + 1))
    fi
  done
  echo "$passed passed, $failed failed, 0 skipped"
  ((failed == 0))
}
