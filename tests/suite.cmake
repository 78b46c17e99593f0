# The tests, for CTest. They run on build/, and all their paths are relative, so that a tree can be
# built on one machine and tested on another. The first part of a test's name is its label.

# suite(NAME NEED... -- COMMAND...); the script `with` lists the needs.
function(suite name)
  add_test(NAME ${name} COMMAND ../../tests/with ${ARGN})
  string(REGEX MATCH "^[^/]+" label ${name})
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 1800)
  if(label STREQUAL gpu)
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endfunction()

list(TRANSFORM CUBINET_TARGETS REPLACE "[af]$" "" OUTPUT_VARIABLE capabilities)
list(GET capabilities 0 first)
if(90 IN_LIST capabilities)
  set(first 90)
endif()
set(library build/lib/libcubinet.so)

suite(host/unit build/bin/cubinet-unit -- build/bin/cubinet-unit)
set(pytest python3 -m pytest -q -rs -p no:cacheprovider)
foreach(part cli interface manual benchmark structure)
  suite(tooling/${part} pytest -- ${pytest} tests/tooling/test_${part}.py)
endforeach()
foreach(part cubins packages release simulator)
  suite(tooling/${part} pytest build-tree nvrtc -- ${pytest} tests/tooling/test_${part}.py)
endforeach()
set_tests_properties(tooling/packages tooling/release PROPERTIES COST 200)

suite(sim/python no-gpu torch build/wheel/*.whl build/sim/libcuda.so.1 -- env CUBINET_SIM_GPUS=${first}
      CUBINET_SIMULATOR=build/sim tests/python_test)
suite(gpu/python gpu torch build/wheel/*.whl -- tests/python_test)
set_tests_properties(sim/python gpu/python PROPERTIES DEPENDS tooling/packages COST 100)

foreach(program scenarios faults soak)
  suite(sim/${program} ${first} -- build/bin/cubinet-${program})
endforeach()
foreach(program scenarios soak wrappers)
  suite(gpu/${program} gpu build/bin/cubinet-${program} -- build/bin/cubinet-${program})
endforeach()
suite(gpu/kernels gpu -- tests/gpu_kernels_test)
foreach(example decode-step serve-loop)
  suite(sim/${example} ${first} -- build/bin/${example} ${library})
  suite(gpu/${example} gpu -- build/bin/${example} ${library})
endforeach()
suite(sim/rust rust ${first} -- tests/rust_test)

# A portable variant is simulated for one target, unless its code differs for others: in how it
# upcasts e4m3, or in PDL.
set(differing "fp16_kve4m3_d128|combine|e4m3_.*_m(16n16|32)$|^quantize")
foreach(variant IN LISTS CUBINET_BUILT_VARIANTS)
  string(REPLACE " " ";" words ${variant})
  list(POP_FRONT words name targets)
  string(REPLACE "," ";" targets ${targets})
  foreach(target IN LISTS targets)
    string(REGEX MATCH "[0-9]+" capability ${target})
    if(capability EQUAL first OR name MATCHES ${differing} OR NOT variant MATCHES ",")
      set(entry ${name}_sm${target})
      suite(sim/${entry} ${capability} -- build/bin/cubinet-check --filter ${entry})
    endif()
  endforeach()
endforeach()
