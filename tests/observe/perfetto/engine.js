// Runs the trace processor of Perfetto's UI, a web worker, with its RPC on stdin and stdout.
//
//   node engine.js UI_FOLDER
"use strict";
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));

// The worker asks for its WebAssembly this way.
class XMLHttpRequest {
    open(method, url) {
        this.response = read(url);
    }
    send() {}
}

// A context of its own, because the worker refuses to start where it sees Node's globals.
const worker = vm.createContext({
    WorkerGlobalScope: class {},
    XMLHttpRequest,
    URL,
    TextDecoder,
    performance,
    setTimeout,
    console: new console.Console(process.stderr),
    crypto: require("crypto").webcrypto,
    location: { href: "file:///" },
});
vm.runInContext("self = globalThis", worker);
vm.runInContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
const Bytes = vm.runInContext("Uint8Array", worker);
worker.onmessage({ data: port });
process.stdin.on("data", (request) => port.onmessage({ data: new Bytes(request) }));
