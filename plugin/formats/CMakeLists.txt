target_sources(spillway_host PRIVATE
  formats.cc
  integer_layout.cc
  matrix.cc
  slot.cc
)

# The IQ formats' tables come from the `gguf` package.
set(codebooks ${CMAKE_CURRENT_BINARY_DIR}/codebooks.h)
add_custom_command(OUTPUT ${codebooks} DEPENDS codebooks.py VERBATIM
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/codebooks.py ${codebooks})
add_custom_target(spillway_codebooks DEPENDS ${codebooks})
add_dependencies(spillway_host spillway_codebooks)
