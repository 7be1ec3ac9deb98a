find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sim_sources CONFIGURE_DEPENDS sim/*.cpp)
add_library(millpond_sim SHARED ${sim_sources})
compile_by_folder(millpond_sim)
target_include_directories(millpond_sim PUBLIC . ../src)

add_library(cublas SHARED sim/blas/blas_api.cpp)
set_target_properties(cublas PROPERTIES SOVERSION 13)
target_link_libraries(cublas PRIVATE millpond_sim)

# These run one thread at a time, so TSan could find nothing in them, and they are its slowest.
set(tests_without_threads WholePrograms.Are* WholePrograms.Fail* WholePrograms.ThatSpill*
  RandomPrograms.Fail* RandomPrograms.PassTheOrderChecker RandomPrograms.TagPauseAndSpill
  RandomPrograms.RaiseNoFalseAlarmWhenChecked RandomLargerJobs.ReadOnlyRightValues)
set(test_filter *)
if(MILLPOND_SANITIZE STREQUAL "thread")
  list(JOIN tests_without_threads : test_filter)
  string(PREPEND test_filter -)
endif()

function(add_test_program name library)
  add_executable(${name} ${ARGN})
  compile_by_folder(${name})
  target_include_directories(${name} PRIVATE cpp)
  target_compile_definitions(${name} PRIVATE MILLPOND_SIM_PATH="$<TARGET_FILE:millpond_sim>")
  target_link_libraries(${name} PRIVATE ${library} millpond_sim GTest::gmock_main)
  if(MILLPOND_SANITIZE)
    # The tests' own code takes long to optimise, and their time goes to the core and the simulator.
    target_compile_options(${name} PRIVATE -Og)
  endif()
  gtest_discover_tests(${name} DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES TEST_FILTER ${test_filter}
    PROPERTIES TIMEOUT 300)
endfunction()

file(GLOB abi_tests CONFIGURE_DEPENDS abi/*.cpp)
file(GLOB program_sources CONFIGURE_DEPENDS abi/programs/*.cpp)
add_test_program(abi_tests millpond ${abi_tests} ${program_sources})
target_link_libraries(abi_tests PRIVATE cublas)
file(GLOB core_tests CONFIGURE_DEPENDS cpp/*.cpp cpp/support/*.cpp)
add_test_program(core_tests millpond_core ${core_tests})
find_path(CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include ENV CUDA_HOME PATH_SUFFIXES include)
if(CUDA_HEADERS)
  target_include_directories(core_tests SYSTEM PRIVATE ${CUDA_HEADERS})
endif()

# benchmarks/without_gpu.py builds and runs these.
add_executable(ablation EXCLUDE_FROM_ALL policy/ablation.cpp policy/scenarios.cpp)
target_link_libraries(ablation PRIVATE millpond_core)
add_executable(against_stock EXCLUDE_FROM_ALL policy/against_stock.cpp ${program_sources})
target_compile_definitions(against_stock PRIVATE MILLPOND_SIM_PATH="$<TARGET_FILE:millpond_sim>")
target_link_libraries(against_stock PRIVATE millpond millpond_sim cublas)
add_executable(larger EXCLUDE_FROM_ALL policy/larger.cpp)
target_compile_definitions(larger PRIVATE MILLPOND_SIM_PATH="$<TARGET_FILE:millpond_sim>")
target_link_libraries(larger PRIVATE millpond_core millpond_sim)
