target_sources(spillway_host PRIVATE
  cache.cc
  environment.cc
  host_cache.cc
  host_store.cc
  options.cc
  plan.cc
  profile.cc
  read_ahead.cc
  simulate.cc
  split.cc
  statistics.cc
)
