find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sim_sources CONFIGURE_DEPENDS sim/*.cpp)
add_library(millpond_sim SHARED ${sim_sources})
compile_by_folder(millpond_sim)
target_include_directories(millpond_sim PUBLIC . ../src)

function(add_test_program name library)
  add_executable(${name} ${ARGN})
  compile_by_folder(${name})
  target_include_directories(${name} PRIVATE cpp)
  target_compile_definitions(${name} PRIVATE MILLPOND_SIM_PATH="$<TARGET_FILE:millpond_sim>")
  target_link_libraries(${name} PRIVATE ${library} millpond_sim GTest::gmock_main)
  gtest_discover_tests(${name} DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

file(GLOB abi_tests CONFIGURE_DEPENDS abi/*.cpp)
add_test_program(abi_tests millpond ${abi_tests})
file(GLOB core_tests CONFIGURE_DEPENDS cpp/*.cpp cpp/support/*.cpp)
add_test_program(core_tests millpond_core ${core_tests})
find_path(CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include ENV CUDA_HOME PATH_SUFFIXES include)
if(CUDA_HEADERS)
  target_include_directories(core_tests SYSTEM PRIVATE ${CUDA_HEADERS})
endif()

# benchmarks/without_gpu.py builds and runs it.
add_executable(ablation EXCLUDE_FROM_ALL policy/ablation.cpp)
target_link_libraries(ablation PRIVATE millpond_core)
