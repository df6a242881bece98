from deployments.grammar.sandbox import serve

serve(eval)
