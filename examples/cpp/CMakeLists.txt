cmake_minimum_required(VERSION 3.22)
project(two_streams LANGUAGES CXX)

find_package(millpond REQUIRED)
add_executable(two_streams two_streams.cpp)
target_link_libraries(two_streams PRIVATE millpond::millpond)
