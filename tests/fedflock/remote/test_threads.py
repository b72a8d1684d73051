import subprocess
import sys

# In a process of its own, where no other test has left a gRPC call behind.
CANCELLED_CALLS = """
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from fedflock.remote.threads import run_in_thread

def follow(request, context):
    context.add_callback((ended := threading.Event()).set)
    yield b"line"
    ended.wait(5)

methods = {"Follow": grpc.unary_stream_rpc_method_handler(follow)}
server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Log", methods)])
address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
server.start()
kept = []  # as by the traceback that a notebook keeps

async def first_line():
    async with grpc.aio.insecure_channel(address) as channel:
        kept.append(channel)
        return await channel.unary_stream("/Log/Follow")(b"").read()

print({run_in_thread(first_line()) for _ in range(300)})
server.stop(None).wait()
"""


def test_a_cancelled_call_causes_no_traceback_in_a_later_one():
    ran = subprocess.run([sys.executable, "-c", CANCELLED_CALLS], capture_output=True, text=True)
    assert "Event loop is closed" not in ran.stderr
    assert ran.stdout == "{b'line'}\n"
