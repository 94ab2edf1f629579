// The Arm side. It says where it mapped the shared file, and then runs a message for each byte on
// its standard input.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "message.h"

using namespace postops::cpu;

static void run(Message& m) {
  const Kernel& kernel = kBaselineKernel;
  const postops::Pass* chain = m.has_chain ? &m.chain : nullptr;
  const auto [begin, end] = m.first;
  switch (m.entry) {
    case Entry::forward:
      return kernel.forward(m.chain, begin, end);
    case Entry::backward:
      return kernel.backward(m.chain, begin, end, m.sums);
    case Entry::measure:
      return kernel.norm.measure(m.norm, begin, end, m.slots);
    case Entry::norm_forward:
      return kernel.norm.forward(m.norm, chain, m.to, begin, end);
    case Entry::norm_backward:
      return kernel.norm.backward(m.norm, chain, m.sums, m.from, m.to, begin, end, m.slots);
    case Entry::finish_backward:
      return kernel.norm.finish_backward(m.norm, m.other, m.from, m.to, begin, end);
    case Entry::multiply:
      return kernel.product.multiply(m.product, m.first, m.second, chain);
    case Entry::convolve:
      return kernel.product.convolve(m.convolution, m.is_backward, m.from, m.to, m.first, chain);
    case Entry::add_weight_grad:
      return kernel.product.add_weight_grad(m.convolution, m.from, m.other, m.first, m.second,
                                            static_cast<float*>(m.to));
    case Entry::measure_softmax:
      return kernel.softmax.measure(m.softmax, begin, end);
    case Entry::differentiate_softmax:
      return kernel.softmax.differentiate(m.softmax, begin, end);
    case Entry::draw:
      return kernel.draw(m.seed, m.threshold, static_cast<bool*>(m.to), begin, end);
  }
}

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  void* shared = mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED || write(STDOUT_FILENO, &shared, sizeof(shared)) < 0) return 1;
  for (char signal; read(STDIN_FILENO, &signal, 1) == 1;) {
    run(*static_cast<Message*>(shared));
    if (write(STDOUT_FILENO, &signal, 1) < 0) return 1;
  }
}
