cmake_minimum_required(VERSION 3.22)
project(over_the_limit LANGUAGES C)

find_package(millpond REQUIRED)
add_executable(over_the_limit over_the_limit.c)
target_link_libraries(over_the_limit PRIVATE millpond::millpond)
