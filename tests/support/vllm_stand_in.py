"""A server on loopback that answers as vLLM 0.32 does, and really samples: with transformers, peft and a tiny model."""

import copy
import json
import socket
import struct
import threading
from collections import defaultdict, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

# What a model's generation config might give to a request that does not say otherwise.
_DEFAULTS = {"temperature": 0.6, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.5, "max_tokens": 16, "n": 1}


class _Refusal(Exception):
    pass


class _SplitMLP(nn.Module):
    """glm4's MLP, with the layers that vLLM wants an adapter to name."""

    def __init__(self, fused):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(*fused.down_proj.weight.shape, bias=False) for _ in range(2))
        self.gate_proj.weight.data, self.up_proj.weight.data = fused.gate_up_proj.weight.data.chunk(2)
        self.down_proj = fused.down_proj

    def forward(self, hidden):
        return self.down_proj(nn.functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class StandIn:
    """The attributes before `adapters` are the server's flags, and a test may change them at any time.

    `faults[route]` holds what the next requests to a route meet: None, a method name of `_Handler`, or a function that
    is called first. `skew` multiplies the logits, so that the server samples from another distribution than the model.
    """

    def __init__(self, folder, **flags):
        self.base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        for layer in self.base.model.layers if self.base.config.model_type == "glm4" else ():
            layer.mlp = _SplitMLP(layer.mlp)
        self.name = self.root = str(folder)
        self.max_model_len, self.max_lora_rank = self.base.config.max_position_embeddings, 16
        self.logprobs_mode, self.runtime_lora, self.sees_files = "raw_logprobs", True, True
        self.api_key, self.max_new_tokens, self.skew = None, None, 1.0
        assert flags.keys() <= vars(self).keys()
        vars(self).update(flags)
        self.adapters, self.requests, self.replies, self.faults = {}, [], [], defaultdict(deque)
        self.port, self._lock = 0, threading.Lock()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        """A restarted server has the same port, and no adapter."""
        self.adapters, self._http = {}, _Server(("127.0.0.1", self.port), _Handler)
        self._http.stand_in, self.port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def bodies(self, route):
        return [body for asked, body in self.requests if asked == route]

    def answer(self, route, body):
        routes = {"models": self._models, "completions": self._completions}
        if self.runtime_lora:
            routes |= {"load_lora_adapter": self._load, "unload_lora_adapter": self._unload}
        if route not in routes:
            return 404, json.dumps({"detail": "Not Found"})
        try:
            with self._lock:
                return 200, routes[route](body)
        except _Refusal as refusal:
            status, message = refusal.args
            return status, json.dumps({"error": {"message": message, "param": None, "code": status}})

    def _models(self, _body):
        cards = [{"id": self.name, "root": self.root, "parent": None, "max_model_len": self.max_model_len}]
        for name, (path, _) in self.adapters.items():
            cards.append({"id": name, "root": path, "parent": self.name, "max_model_len": None})
        return json.dumps({"object": "list", "data": cards})

    def _load(self, body):
        name, path = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters:
            raise _Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not (self.sees_files and path.is_absolute() and path.is_dir()):
            raise _Refusal(404, f"Loading lora {name} failed: No adapter found for {path}")
        if (rank := json.loads((path / "adapter_config.json").read_text())["r"]) > self.max_lora_rank:
            raise _Refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        layers = {key.rsplit(".", 2)[0] for key in load_file(path / "adapter_model.safetensors")}
        if unexpected := layers - {f"base_model.model.{each}" for each, _ in self.base.named_modules()}:
            raise _Refusal(500, f"While loading {path}, expected other target modules but received {unexpected}.")
        self.adapters[name] = str(path), PeftModel.from_pretrained(copy.deepcopy(self.base), path).eval()
        return f"Success: LoRA adapter '{name}' added successfully."

    def _unload(self, body):
        if not self.adapters.pop(name := body["lora_name"], None):
            raise _Refusal(404, f"The lora adapter '{name}' cannot be found.")
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _completions(self, body):
        request = _DEFAULTS | body
        if request["model"] not in self.adapters:
            raise _Refusal(404, f"The model `{request['model']}` does not exist.")
        if len(request["prompt"]) + request["max_tokens"] > self.max_model_len:
            raise _Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        assert request["stream"] and request["return_token_ids"] and request["logprobs"] == 0
        replies = self._sample(self.adapters[request["model"]][1], request)
        self.replies.append((request, replies))
        # As in vLLM, the events of a request's replies are interleaved.
        spans = [slice(0, 1), *(slice(at, at + 2) for at in range(1, request["max_tokens"], 2))]
        choices = [
            {"index": index, "text": "", "token_ids": ids[span], "logprobs": {"token_logprobs": log_probs[span]}}
            for span in spans
            for index, (ids, log_probs) in enumerate(replies)
            if ids[span]
        ]
        events = [json.dumps({"object": "text_completion", "choices": [choice]}) for choice in choices]
        return "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))

    @torch.no_grad()
    def _sample(self, model, request):
        stops = set(request.get("stop_token_ids", ()))
        stops |= set() if request.get("ignore_eos") else set(self.base.generation_config.eos_token_id)
        randoms = [torch.Generator().manual_seed(request["seed"] + index) for index in range(request["n"])]
        seen, replies = torch.tensor([request["prompt"]] * request["n"]), [([], []) for _ in randoms]
        for _ in range(min(request["max_tokens"], self.max_new_tokens or self.max_model_len)):
            raw = model(input_ids=seen).logits[:, -1] * self.skew
            processed = _processed(raw, seen, request).log_softmax(1)
            given = {"raw_logprobs": raw.log_softmax(1), "raw_logits": raw + 20, "processed_logprobs": processed}
            drawn = [torch.multinomial(p, 1, generator=each) for p, each in zip(processed.exp(), randoms, strict=True)]
            for (ids, log_probs), token, row in zip(replies, drawn, given[self.logprobs_mode], strict=True):
                if not (ids and ids[-1] in stops):
                    ids.append(int(token))
                    log_probs.append(float(row[token]))
            seen = torch.cat([seen, torch.stack(drawn)], 1)
        return replies


def _processed(logits, seen, request):
    if allowed := request.get("allowed_token_ids"):
        logits = logits.masked_fill(~torch.isin(torch.arange(logits.shape[1]), torch.tensor(allowed)), -torch.inf)
    logits = RepetitionPenaltyLogitsProcessor(request["repetition_penalty"])(seen, logits) / request["temperature"]
    if request["top_k"]:
        logits = TopKLogitsWarper(request["top_k"])(seen, logits)
    return TopPLogitsWarper(request["top_p"])(seen, logits) if request["top_p"] < 1 else logits


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stand_in = self.server.stand_in
        self.route = self.path.removeprefix("/v1/")
        self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        stand_in.requests.append((self.route, self.body))
        fault = None
        with suppress(IndexError):
            fault = stand_in.faults[self.route].popleft()
        if isinstance(fault, str):
            return getattr(self, fault)()
        if fault:
            fault()
        if stand_in.api_key and (given := self.headers.get("Authorization")) != f"Bearer {stand_in.api_key}":
            # Some gateways repeat the key that they were given.
            return self._send(401, json.dumps({"error": f"Unauthorized: {given}"}))
        return self._send(*stand_in.answer(self.route, self.body))

    do_POST = do_GET

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

    def stall(self):
        """Say nothing until the client hangs up."""
        self.rfile.read(1)

    def overload(self):
        self._send(503, "Service Unavailable")

    def garbage(self):
        self._send(200, "data: <html>\n\n")

    def engine_dies(self):
        self._send(200, 'data: {"error": {"message": "EngineCore encountered an issue."}}\n\ndata: [DONE]\n\n')

    def break_off(self):
        self._send(200, self._usual().removesuffix("data: [DONE]\n\n"))

    def nan(self):
        self._send(200, self._usual().replace('"token_logprobs": [', '"token_logprobs": [NaN], "was": [', 1))

    def foreign_id(self):
        self._send(200, self._usual().replace('"token_ids": [', '"token_ids": [999999], "was": [', 1))

    def _usual(self):
        return self.server.stand_in.answer(self.route, self.body)[1]

    def _send(self, status, text):
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
