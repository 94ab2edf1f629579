#include "base/switches.h"

namespace postops {

Switches switches;
TileCounts tile_counts;

}  // namespace postops
