target_sources(spillway_host PRIVATE
  cache.cc
  host_store.cc
  options.cc
  plan.cc
  split.cc
  statistics.cc
)
