"""The libraries that we are timed against. Each is imported only when one of its tasks runs."""

from benchmarks.peers import cudnn, fla, flashinfer, sglang, sparse_layers
from benchmarks.peers.base import Peer
from benchmarks.peers.recurrent import vllm

PEERS: dict[str, Peer] = {"SGLang": sglang, "FlashInfer": flashinfer, "cuDNN": cudnn, "FLA": fla, "vLLM": vllm}
PEERS = sparse_layers.added_to(PEERS)
