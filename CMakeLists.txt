cmake_minimum_required(VERSION 3.22)
project(millpond VERSION 0.3.0 LANGUAGES CXX)

option(MILLPOND_PYTHON "Build the Python module" OFF)
option(MILLPOND_TESTS "Build the C++ tests and the simulated driver" OFF)
set(MILLPOND_SANITIZE "" CACHE STRING "For example address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(MILLPOND_SANITIZE)
  add_compile_options(-fsanitize=${MILLPOND_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${MILLPOND_SANITIZE})
endif()
find_package(Threads REQUIRED)

# Most of a file's time goes to the standard headers, so each folder is compiled as one unit.
option(MILLPOND_UNITS "Compile each folder as one unit" ON)
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${MILLPOND_UNITS} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

# The tests link the core directly. Everything else uses the one shared library.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(millpond_core OBJECT ${core_sources})
compile_by_folder(millpond_core)
if(MILLPOND_UNITS)
  target_precompile_headers(millpond_core PRIVATE <algorithm> <array> <atomic> <chrono>
    <condition_variable> <deque> <filesystem> <fstream> <functional> <future> <list> <map> <memory>
    <mutex> <optional> <set> <span> <sstream> <thread> <unordered_map> <vector>)
endif()
target_include_directories(millpond_core PUBLIC include src)
# cmake/exports.map hides all but the C ABI.
set_target_properties(millpond_core PROPERTIES CXX_VISIBILITY_PRESET default)
# Vectors over a few counters or pointers cost more to pack than they save.
target_compile_options(millpond_core PRIVATE -fno-semantic-interposition -fno-plt -fno-tree-slp-vectorize)
target_compile_definitions(millpond_core PRIVATE MILLPOND_VERSION="${PROJECT_VERSION}")
target_link_libraries(millpond_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(millpond SHARED)
add_library(millpond::millpond ALIAS millpond)
target_link_libraries(millpond PRIVATE $<BUILD_INTERFACE:millpond_core>)
target_include_directories(millpond INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# Frees arrive until the process ends, so the library is never unloaded.
target_link_options(millpond PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_target_properties(millpond_core millpond PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(millpondConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS millpond EXPORT millpond LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT millpond NAMESPACE millpond:: FILE millpondConfig.cmake
  DESTINATION lib/cmake/millpond)
install(FILES ${PROJECT_BINARY_DIR}/millpondConfigVersion.cmake DESTINATION lib/cmake/millpond)

if(MILLPOND_PYTHON)
  add_subdirectory(python)
endif()
if(MILLPOND_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
