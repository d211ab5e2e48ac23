PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
LOCK := constraints.txt
C_PROGRAM := src/onnxport/codegen/c/program
# Debian's packages, where this user may install them.
APT_INSTALL = test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -qq -y --no-install-recommends
ARM_TOOLS := qemu-user g++-aarch64-linux-gnu g++-arm-linux-gnueabihf
BOARD_TOOLS := openssh-client openssh-server busybox-static bubblewrap mksh musl
NCNN_SOURCE := ncnn-1.0.20261020.tar.gz
NCNN_SHA256 := ad8cdd63e9755cfa8e23b9b6d9ce46156077d80298a89e7c3ba325ffccfca200

.PHONY: demo setup test sweep fuzz bench lint format lock

demo: .venv/.base
	$(BIN)/onnxport export examples/embedding.onnx --to onnx --cut-l2-norm --mean 127.5 --std 128 -o out/embedding
	$(BIN)/onnxport export examples/digits.nemo --to sherpa-onnx --samples examples/digits.flac -o out/digits
	$(BIN)/python examples/make_lidar.py out/lidar.pth
	$(BIN)/onnxport export out/lidar.pth --to libspconv --preset kitti -o out/lidar

setup: .venv/.all

test: setup rknn-toolkit ncnn chromium cmake onnxruntime-c board-tools bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not sweep"

# A few files hold most of the time here, so the workers share tests and not files.
sweep: setup rknn-toolkit ncnn cmake onnxruntime-c ncnn-c arm-tools board-tools old-systems bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m sweep

fuzz: setup
	ONNXPORT_FUZZ=30 $(BIN)/python -m pytest -m fuzz --timeout 0

bench: setup rknn-toolkit .venv/peers
	$(BIN)/python -m benchmarks $(ONLY)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -std=c99 -O3 -Wall -Wextra -Wshadow -Werror -pedantic -shared -fPIC -o .venv/steps.so -I$(C_PROGRAM) \
		$(addprefix $(C_PROGRAM)/,steps/*.c tensor.c workspace.c files.c)

format: setup
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Records what .venv holds. Local labels such as +cpu are dropped, so that each machine takes its own build.
# The lines above the first empty one are written by hand, and stay.
lock:
	{ sed '/^$$/q' $(LOCK); $(PIP) freeze --exclude-editable | sed 's/+.*//'; } > $(LOCK).new
	mv $(LOCK).new $(LOCK)

.PHONY: rknn-toolkit ncnn chromium cmake onnxruntime-c ncnn-c arm-tools board-tools old-systems bytecode
# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the package again.
bytecode: .venv/.pip
	$(BIN)/python -m compileall -q src

# onnxruntime's C library and header, which its wheel lacks. ONNXRUNTIME names a copy that is there already.
onnxruntime-c: .venv/.pip
	@test -n "$$ONNXRUNTIME" || test -e .venv/onnxruntime-c/lib/libonnxruntime.so || \
		micromamba create -q -y -p "$(CURDIR)/.venv/onnxruntime-c" -c conda-forge 'onnxruntime-cpp=1.24.2=*cpu' || \
		{ echo "The tests of C programs need onnxruntime. Install micromamba, or set ONNXRUNTIME to a release."; exit 1; }

chromium:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } > /dev/null || \
		{ $(APT_INSTALL) chromium > /dev/null; } || \
		{ echo "The tests of the report need Chromium on PATH. Install it with your package manager."; exit 1; }

cmake:
	@{ command -v cmake && command -v c++; } > /dev/null || { $(APT_INSTALL) cmake g++ > /dev/null; } || \
		{ echo "The tests of the C library need CMake and a C++ compiler. Install them with your package manager."; exit 1; }

arm-tools:
	@{ command -v qemu-aarch64 && command -v qemu-arm && command -v aarch64-linux-gnu-g++ && \
		command -v arm-linux-gnueabihf-g++; } > /dev/null || { $(APT_INSTALL) $(ARM_TOOLS) > /dev/null; } || \
		{ echo "The tests for ARM need these Debian packages: $(ARM_TOOLS)"; exit 1; }

# The tests start an sshd of their own on 127.0.0.1. BusyBox in bubblewrap is the board.
# The file in /etc/ssh keeps Debian from also starting a new sshd for the whole network.
board-tools:
	@{ command -v ssh && test -x /usr/sbin/sshd && command -v busybox && command -v bwrap && command -v mksh && ls /lib/ld-musl-*; } > /dev/null || \
		{ { test -x /usr/sbin/sshd || install -D -m 644 /dev/null /etc/ssh/sshd_not_to_be_run; } && \
		$(APT_INSTALL) $(BOARD_TOOLS) > /dev/null; } || \
		{ echo "The tests of boards need these Debian packages: $(BOARD_TOOLS)"; exit 1; }

# The C libraries of boards that are older than the cross-compilers. OLD_SYSTEMS names a folder that has both.
# uClibc builds in about three minutes.
old-systems: $(if $(OLD_SYSTEMS),,.venv/old-systems/glibc .venv/old-systems/uclibc/lib/libc.so.0)

.venv/old-systems/glibc: | .venv/.pip
	micromamba create -q -y -p "$(CURDIR)/$@" -c conda-forge 'sysroot_linux-aarch64=2.17'

.venv/old-systems/uclibc/lib/libc.so.0: | .venv/.pip arm-tools
	@ls /usr/src/uClibc-ng-*.tar.xz > /dev/null 2>&1 || { $(APT_INSTALL) uclibc-source xz-utils > /dev/null; } || \
		{ echo "The tests for uClibc need Debian's uclibc-source."; exit 1; }
	mkdir -p .venv/old-systems/uclibc && cd .venv/old-systems/uclibc && \
		tar -xf /usr/src/uClibc-ng-*.tar.xz --strip-components 1 && \
		printf '%s\n' TARGET_arm=y CONFIG_ARM_EABI=y ARCH_WANTS_LITTLE_ENDIAN=y UCLIBC_HAS_FPU=y DO_C99_MATH=y \
			UCLIBC_HAS_THREADS_NATIVE=y 'KERNEL_HEADERS="/usr/arm-linux-gnueabihf/include"' > .config && \
		$(MAKE) -s CROSS_COMPILE=arm-linux-gnueabihf- olddefconfig > /dev/null && \
		$(MAKE) -s CROSS_COMPILE=arm-linux-gnueabihf- UCLIBC_EXTRA_CFLAGS="-w -marm -fno-stack-protector" \
			UCLIBC_EXTRA_LDFLAGS=-Wl,--hash-style=sysv libs

# ncnn's C library, which its wheel, Debian and conda-forge lack. NCNN names a shared build that is there already.
# Without AVX it builds in about three minutes. pip takes the source package only by its link, because its setup.py
# makes a version of the day's date.
ncnn-c: $(if $(NCNN),,.venv/ncnn-c/lib/libncnn.so)

.venv/ncnn-c/lib/libncnn.so: | .venv/.pip cmake
	rm -rf .venv/ncnn-source
	link=$$($(BIN)/python -m pip index versions ncnn -vv 2>&1 | grep -o 'http[^ ]*/$(NCNN_SOURCE)' | head -n 1) && \
		$(PIP) download --no-deps --dest .venv/ncnn-source "$$link#sha256=$(NCNN_SHA256)"
	tar -xf .venv/ncnn-source/*.tar.gz -C .venv/ncnn-source --strip-components 1
	cmake -S .venv/ncnn-source -B .venv/ncnn-source/build -DCMAKE_INSTALL_PREFIX="$(CURDIR)/.venv/ncnn-c" \
		-DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNCNN_SHARED_LIB=ON \
		-DNCNN_RUNTIME_CPU=OFF -DNCNN_AVX=OFF -DNCNN_BF16=OFF -DNCNN_BUILD_TOOLS=OFF -DNCNN_BUILD_EXAMPLES=OFF \
		-DNCNN_BUILD_BENCHMARK=OFF > /dev/null
	cmake --build .venv/ncnn-source/build --target install > /dev/null
	rm -rf .venv/ncnn-source

rknn-toolkit: .venv/.base
	@test -n "$$ONNXPORT_RKNN_PYTHON" || $(BIN)/onnxport setup rknn

ncnn: .venv/.base
	@test -n "$$ONNXPORT_NCNN_PYTHON" || $(BIN)/onnxport setup ncnn

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(PIP) install "pip>=25.1"
	touch $@

.venv/.base: .venv/.pip pyproject.toml $(LOCK)
	$(PIP) install --constraint $(LOCK) --editable ".[sherpa]"
	touch $@

# The exact torch version is what lets pip take a CPU build where its indexes offer one.
.venv/.all: .venv/.base
	$(PIP) install --constraint $(LOCK) --editable ".[torch,hub,mmseg,sherpa,nemo,litert,openvino,qnn,clouds,video]" --group dev
	touch $@

# The peers get an environment without torch: some import it when they find it, and would look slower than they are.
.venv/peers: .venv/.pip $(LOCK)
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --constraint $(LOCK) onnxruntime onnxscript onnxslim \
		onnxsim==0.8.1 polygraphy==0.53.6 onnx-graphsurgeon==0.6.1
	touch $@
