foreach(name arena cpu_experts host_cache miss_server parser_fuzz placement product_plan slot split system tactic_file
             worker_pool)
  add_executable(${name}_test ${name}_test.cc)
  target_link_libraries(${name}_test PRIVATE spillway_host)
  add_test(NAME ${name} COMMAND ${name}_test)
endforeach()
target_sources(miss_server_test PRIVATE ${PROJECT_SOURCE_DIR}/plugin/experts/engine/miss_server.cc)
target_sources(product_plan_test PRIVATE ${PROJECT_SOURCE_DIR}/plugin/cuda/product/plan.cc)
