from deployments.util.sandbox import serve

names = {"os": __import__("os")}
serve(lambda code: eval(code, names), lambda code: exec(code, names))
