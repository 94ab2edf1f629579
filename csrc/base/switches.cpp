#include "base/switches.h"

namespace postops {

Switches switches;

}  // namespace postops
