"""Runs x86-64 kernels under Bochs, for test/support/bochs.ts, which holds their memory and describes the protocol.

It reads requests from descriptor 3 until they end, and writes replies to descriptor 4.
"""

import ctypes
import os
import struct

import bochscpu
import bochscpu.cpu
import bochscpu.memory

PAGE = 4096
GIB = 2**30
# Addresses map to themselves. The caller's memory is the first 4 GiB, and the emulator's own lies above it.
PAGE_TABLES = 4 * GIB
EXIT = PAGE_TABLES + 2 * PAGE
STACK_TOP = PAGE_TABLES + 2**24
FIRST_CODE = STACK_TOP
MAPPED_GIB = 8

PRESENT_AND_WRITABLE, LARGE_PAGE = 0x3, 0x80
CR4_OSFXSR, CR4_OSXMMEXCPT, CR4_OSXSAVE = 1 << 9, 1 << 10, 1 << 18
XCR0_UP_TO_ZMM = 0xE7
MXCSR_DEFAULT = 0x1F80
LONG_CODE_SEGMENT, DATA_SEGMENT = 0x209B, 0x93
UD2 = b"\x0f\x0b"

READ, WRITE, RETURNED, FAULTED = range(4)


class Machine:
    def __init__(self, requests, replies):
        self.requests, self.replies = requests, replies
        self.own = {}
        self.borrowed = {}
        self.spare = []
        self.next_code = FIRST_CODE
        self.entries = []
        self.vector = self.rip = self.rax = None
        self.session = bochscpu.Session()
        self.session.missing_page_handler = self.on_missing_page
        self.hook = bochscpu.Hook()
        self.hook.exception = self.on_exception
        self.state = initial_state()

        self.store(PAGE_TABLES, struct.pack("<Q", PAGE_TABLES + PAGE | PRESENT_AND_WRITABLE))
        for index in range(MAPPED_GIB):
            entry = index * GIB | PRESENT_AND_WRITABLE | LARGE_PAGE
            self.store(PAGE_TABLES + PAGE + 8 * index, struct.pack("<Q", entry))
        self.store(EXIT, UD2)

    def own_page(self, page):
        if page not in self.own:
            self.own[page] = bochscpu.memory.allocate_host_page()
            bochscpu.memory.page_insert(page, self.own[page])
        return self.own[page]

    def store(self, address, data):
        """Writes within one page of the emulator's own memory."""
        ctypes.memmove(self.own_page(address - address % PAGE) + address % PAGE, data, len(data))

    def reply(self, kind, value, data=b""):
        self.replies.write(struct.pack("<II", kind, value) + data)

    def on_missing_page(self, address):
        page = address - address % PAGE
        if page >= PAGE_TABLES:
            self.own_page(page)
            return
        self.reply(READ, page)
        self.replies.flush()
        host = self.spare.pop() if self.spare else bochscpu.memory.allocate_host_page()
        data = self.requests.read(PAGE)
        ctypes.memmove(host, data, PAGE)
        bochscpu.memory.page_insert(page, host)
        self.borrowed[page] = host, data

    def on_exception(self, session, _cpu, vector, _code):
        if self.vector is None:
            self.vector, self.rip, self.rax = vector, session.cpu.rip, session.cpu.rax
        session.stop()

    def load(self, code):
        """No address is used twice, so that no decoded instruction goes stale."""
        self.entries.append(self.next_code)
        for start in range(0, len(code), PAGE):
            self.store(self.next_code, code[start : start + PAGE])
            self.next_code += PAGE

    def call(self, kernel, arguments, scratch):
        state = self.state
        state.rip, state.rdi, state.rsi, state.rsp = self.entries[kernel], arguments, scratch, STACK_TOP - 8
        self.store(state.rsp, struct.pack("<Q", EXIT))
        self.session.cpu.state = state
        self.vector = None
        self.session.run([self.hook])

        for page, (host, before) in self.borrowed.items():
            after = ctypes.string_at(host, PAGE)
            if after != before:
                self.reply(WRITE, page, after)
            bochscpu.memory.page_remove(page)
            self.spare.append(host)
        self.borrowed.clear()
        # The hook sees the address after the instruction that faulted.
        if self.rip == EXIT + len(UD2):
            self.reply(RETURNED, self.rax % 2**32)
        else:
            self.reply(FAULTED, self.vector, struct.pack("<I", (self.rip - self.entries[kernel]) % 2**32))
        self.replies.flush()


def segment(selector, attributes):
    result = bochscpu.Segment()
    result.present, result.selector, result.base, result.limit, result.attr = True, selector, 0, 2**32 - 1, attributes
    return result


def initial_state():
    """Long mode, with AVX-512 enabled as an operating system would."""
    state = bochscpu.State()
    bochscpu.cpu.set_long_mode(state)
    state.cr3 = PAGE_TABLES
    state.cr4 |= CR4_OSFXSR | CR4_OSXMMEXCPT | CR4_OSXSAVE
    state.xcr0 = XCR0_UP_TO_ZMM
    state.mxcsr = MXCSR_DEFAULT
    state.cs = segment(0x10, LONG_CODE_SEGMENT)
    state.ss = state.ds = state.es = segment(0x18, DATA_SEGMENT)
    return state


def main():
    with open(3, "rb") as requests, open(4, "wb") as replies:
        machine = Machine(requests, replies)
        while header := requests.read(16):
            kernel, arguments, scratch, code_bytes = struct.unpack("<4I", header)
            if code_bytes:
                machine.load(requests.read(code_bytes))
            machine.call(kernel, arguments, scratch)
    # At a normal exit, the bindings would list the objects that their callbacks keep alive.
    os._exit(0)


if __name__ == "__main__":
    main()
