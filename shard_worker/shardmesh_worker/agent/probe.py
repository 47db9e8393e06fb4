"""Tries the connections that gloo and NCCL will make: TCP, to ports that the kernel chose.

The dialler sends the listener's nonce, then payloads behind their lengths. Each gets one byte back.
"""

import asyncio
import contextlib
import secrets
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterable

from shardmesh_common.network.addresses import Address
from shardmesh_protos.v1 import hosts_pb2 as pb

_OPEN_SECONDS = 30
_REPLY_SECONDS = 3
_SIZE_SECONDS = 1
_NONCE_BYTES = 16
_LENGTH_BYTES = 4
_LARGE_BYTES = 2**17  # over any MTU
_MEASURED_BYTES = 2**24
_TCP_OPTIONS_OFFSET, _TIMESTAMPS, _MIN_RTT_OFFSET = 5, 1, 148  # in struct tcp_info
_ZEROS = memoryview(bytes(2**20))


class Listeners:
    """They close by themselves, so an agent that serves has no open port."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[asyncio.Server, asyncio.TimerHandle]] = {}
        self._nonce = secrets.token_bytes(_NONCE_BYTES)

    async def open(self, ips: Iterable[str]) -> list[pb.ProbeTarget]:
        targets = []
        for ip in ips:
            if ip in self._open:
                server, timer = self._open[ip]
                timer.cancel()
            else:
                try:
                    bound = socket.create_server((ip, 0), family=Address(ip, 0).family)
                except OSError:  # the address has just gone, or is not confirmed yet
                    continue
                server = await asyncio.start_server(self._answer, sock=bound, limit=len(_ZEROS))
            timer = asyncio.get_running_loop().call_later(_OPEN_SECONDS, self._close, ip)
            self._open[ip] = server, timer
            port = server.sockets[0].getsockname()[1]
            targets.append(pb.ProbeTarget(ip=ip, port=port, nonce=self._nonce))
        return targets

    def close(self) -> None:
        for ip in list(self._open):
            self._close(ip)

    def _close(self, ip: str) -> None:
        server, timer = self._open.pop(ip)
        timer.cancel()
        server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Cancelled only when the process ends, for which asyncio would log a traceback.
        ends = OSError, EOFError, asyncio.CancelledError
        with contextlib.suppress(*ends), contextlib.closing(writer):
            async with asyncio.timeout(_OPEN_SECONDS):
                if await reader.readexactly(_NONCE_BYTES) != self._nonce:
                    return
                while True:
                    writer.write(self._nonce[:1])
                    await writer.drain()
                    left = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                    while left:
                        left -= len(await reader.readexactly(min(left, len(_ZEROS))))


class _Connection:
    def __init__(self, opened: socket.socket, target: pb.ProbeTarget) -> None:
        self.socket = opened
        self._target = target

    async def greet(self) -> None:
        await self._exchange([self._target.nonce], _REPLY_SECONDS)

    async def carry(self, count: int, seconds: float = _REPLY_SECONDS) -> float:
        """Send this many bytes, and return the time until they are confirmed."""
        first = min(count, _LARGE_BYTES)  # in one write, so in as few packets as can be
        parts: list[bytes | memoryview] = [
            (count - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES).ljust(first, b"\0")
        ]
        parts += [_ZEROS[: count - done] for done in range(first, count, len(_ZEROS))]
        return await self._exchange(parts, seconds)

    def header_bytes(self) -> int:
        facts = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)
        ip = 40 if self.socket.family == socket.AF_INET6 else 20
        return ip + (32 if facts[_TCP_OPTIONS_OFFSET] & _TIMESTAMPS else 20)

    def wire_seconds(self) -> float:
        facts = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT_OFFSET + 4)
        return int.from_bytes(facts[_MIN_RTT_OFFSET:], sys.byteorder) / 1e6

    async def _exchange(self, parts: list[bytes | memoryview], seconds: float) -> float:
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        async with asyncio.timeout(seconds):
            for part in parts:
                await loop.sock_sendall(self.socket, part)
            if await loop.sock_recv(self.socket, 1) != self._target.nonce[:1]:
                raise EOFError
        return time.perf_counter() - started


@contextlib.asynccontextmanager
async def _connected(target: pb.ProbeTarget, seconds: float) -> AsyncIterator[_Connection]:
    address = Address(target.ip, target.port)
    with socket.socket(address.family) as opened:
        opened.setblocking(False)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(opened, address)
        connection = _Connection(opened, target)
        await connection.greet()
        yield connection


async def dial(
    target: pb.ProbeTarget, connect_seconds: float, measure_seconds: float
) -> pb.ProbeResult:
    result = pb.ProbeResult(outcome=pb.PROBE_OUTCOME_PASSED)
    try:
        result.source_ip = _source_towards(target)
        if result.source_ip == target.ip:
            raise EOFError
        async with _connected(target, connect_seconds) as connection:
            trips = [await connection.carry(_LENGTH_BYTES) for _ in range(5)]
            result.round_trip_seconds = min(trips)
            result.wire_seconds = min(connection.wire_seconds(), *trips)
            try:
                await connection.carry(_LARGE_BYTES)
            except TimeoutError:
                result.largest_packet = await _largest_packet(target)
                result.outcome = pb.PROBE_OUTCOME_LARGE_LOST
            else:
                result.bytes_per_second = await _best_rate(connection, measure_seconds)
    except EOFError:
        result.outcome = pb.PROBE_OUTCOME_WRONG_HOST
    except TimeoutError:
        result.outcome = pb.PROBE_OUTCOME_SILENT
    except OSError as error:
        is_refusal = isinstance(error, ConnectionError | PermissionError)
        result.outcome = pb.PROBE_OUTCOME_REFUSED if is_refusal else pb.PROBE_OUTCOME_NO_ROUTE
    return result


def _source_towards(target: pb.ProbeTarget) -> str:
    address = Address(target.ip, target.port)
    with socket.socket(address.family, socket.SOCK_DGRAM) as unsent:
        unsent.connect(address)  # picks a route and sends nothing
        return str(unsent.getsockname()[0])


async def _best_rate(connection: _Connection, seconds: float) -> float:
    count, best = _LARGE_BYTES, 0.0
    deadline = time.monotonic() + seconds
    for round in range(100):
        took = await connection.carry(count)
        best = max(best, count / took)
        if (round >= 2 or took > 0.2) and time.monotonic() >= deadline:
            break
        if took < seconds / 8:
            count = min(2 * count, _MEASURED_BYTES)
    return best


async def _largest_packet(target: pb.ProbeTarget) -> int:
    """Send ever larger single packets, coarsely and then byte by byte, until one is lost."""
    passed = _LENGTH_BYTES
    for step in (96, 1):
        async with _connected(target, _REPLY_SECONDS) as connection:
            headers = connection.header_bytes()
            most = connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPLY_SECONDS):
                    while passed + step <= most:
                        await connection.carry(passed + step, _SIZE_SECONDS)
                        passed += step
    if passed == most:
        raise TimeoutError  # every size passes, so it was not their size that lost them
    return passed + headers
