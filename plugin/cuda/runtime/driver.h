// The driver's calls that CUDA's runtime lacks. They are looked up on first use, so that the library loads
// where there is no driver.
#pragma once

#include <cuda.h>

#include "base/os.h"

namespace spillway::cuda {

struct Driver {
#define SPILLWAY_CALL(ours, theirs) \
  decltype(&theirs) const ours = reinterpret_cast<decltype(&theirs)>(os::find_symbol(library, #theirs))

  void* const library = os::open_library("libcuda.so.1");
  SPILLWAY_CALL(error_text, cuGetErrorString);
  SPILLWAY_CALL(device_attribute, cuDeviceGetAttribute);
  SPILLWAY_CALL(get_context, cuCtxGetCurrent);
  SPILLWAY_CALL(set_context, cuCtxSetCurrent);

  SPILLWAY_CALL(page_size, cuMemGetAllocationGranularity);
  SPILLWAY_CALL(reserve_addresses, cuMemAddressReserve);
  SPILLWAY_CALL(free_addresses, cuMemAddressFree);
  SPILLWAY_CALL(create_pages, cuMemCreate);
  SPILLWAY_CALL(release_pages, cuMemRelease);
  SPILLWAY_CALL(map, cuMemMap);
  SPILLWAY_CALL(unmap, cuMemUnmap);
  SPILLWAY_CALL(set_access, cuMemSetAccess);

#undef SPILLWAY_CALL
};

inline const Driver& driver() {
  static const Driver calls;
  return calls;
}

}  // namespace spillway::cuda
