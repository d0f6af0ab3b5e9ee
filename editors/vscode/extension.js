const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = workspace.getConfiguration("onnxgraft").get("path");
  const documentSelector = [{ language: "graft" }, { scheme: "file", pattern: "**/pack.json" }];
  client = new LanguageClient("onnxgraft", { command, args: ["lsp"] }, { documentSelector });
  return client.start();
};

exports.deactivate = () => client?.stop();
