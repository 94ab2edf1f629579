# Builds train.cpp against the PyTorch and the torch_postops that $(PYTHON) imports:
#   make && ./train
PYTHON ?= python3

FOUND := $(shell $(PYTHON) -c "import torch, torch_postops as tp; \
  print(torch.__path__[0], tp.get_include(), tp.get_library())")
TORCH := $(word 1,$(FOUND))
INCLUDE := $(word 2,$(FOUND))
LIBRARY := $(word 3,$(FOUND))

CXXFLAGS ?= -O2
CPPFLAGS += -std=c++20 -isystem $(TORCH)/include -I $(INCLUDE)
LDFLAGS += -L $(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -Wl,-rpath,$(dir $(LIBRARY))
ifeq ($(shell uname),Linux)
# PyTorch's own libraries are loaded first, since only they know where pip has put CUDA's.
LDFLAGS += -Wl,--no-as-needed,--disable-new-dtags,--allow-shlib-undefined -ltorch_global_deps
endif
LDLIBS += -ltorch -ltorch_cpu -lc10 $(LIBRARY)

train: train.cpp
