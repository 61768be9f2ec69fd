# These use the shardgate that is installed: an environment of their own would have to hold torch.
- id: shardgate-settings
  name: validate [tool.shardgate]
  entry: shardgate validate
  language: system
  files: ^pyproject\.toml$
- id: shardgate-configs
  name: validate DeepSpeed and accelerate configs
  entry: shardgate validate
  language: system
  files: (^|/)((ds|deepspeed)[_-]?(config|z)[^/]*\.h?json|zero[0-3][^/]*\.h?json|accelerate[_-]?configs?(/[^/]+|[^/]*)\.ya?ml)$
