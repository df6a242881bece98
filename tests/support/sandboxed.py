from deployments.sandbox import serve

serve(eval)
