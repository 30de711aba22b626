# docker compose -f docker/compose.yaml up --build --scale actor=4
name: repertory

x-common: &common
  image: repertory:cpu
  platform: linux/amd64
  init: true
  networks: [fenced]
  restart: on-failure:5

services:
  learner:
    <<: *common
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
    # Started again, `serve` goes on from the last checkpoint in --out.
    command: [serve, "${AGENT:-dqn}", "${TASK:-CartPole-v1}", --port, "4000", --actors, "0", --out, "/runs/${RUN:-run}"]
    volumes: [runs:/runs]
    stop_grace_period: 2m
  actor:
    <<: *common
    # The image is the one that the learner's service builds.
    pull_policy: never
    depends_on: [learner]
    command: [join, "learner:4000", --actors, "1"]
    deploy: { replicas: 2 }

networks:
  # Reverb has no authentication, so no port is published and the network has no way out.
  fenced: { internal: true }

volumes:
  runs: {}
