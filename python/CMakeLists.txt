find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB native_sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${native_sources})
compile_by_folder(_native)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_native PRIVATE millpond ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION .)
if(SKBUILD)
  # Beside the package. An editable install's own .pth file sorts before it, as it must.
  install(FILES millpond.pth _millpond_start.py DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()

# The shim's sources ship too, since another PyTorch may be installed later.
set(shim_dir ${CMAKE_CURRENT_BINARY_DIR}/shim)
file(MAKE_DIRECTORY ${shim_dir})
add_custom_target(torch_shim ALL
  COMMAND ${CMAKE_COMMAND} -E env CXX=${CMAKE_CXX_COMPILER} ${Python_EXECUTABLE}
    ${CMAKE_CURRENT_SOURCE_DIR}/millpond/libraries/torch/shim_build.py ${PROJECT_SOURCE_DIR}
    $<TARGET_FILE_DIR:millpond> ${shim_dir}
  DEPENDS millpond VERBATIM)
install(DIRECTORY ${shim_dir}/ DESTINATION lib FILES_MATCHING PATTERN "*.so")
install(DIRECTORY ${PROJECT_SOURCE_DIR}/shims DESTINATION .)
