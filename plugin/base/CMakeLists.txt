target_sources(spillway_host PRIVATE
  arena.cc
  budget.cc
  control_groups.cc
  mappings.cc
  os.cc
  tactic_file.cc
)
target_link_libraries(spillway_host PUBLIC ${CMAKE_DL_LIBS})
