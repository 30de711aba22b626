# Once: openssl genpkey -algorithm ed25519 -out ~/repertory.key
# REPERTORY_KEY="$(cat ~/repertory.key)" docker compose -f docker/compose.yaml up --build --scale actor=4
name: repertory

x-common: &common
  image: repertory:cpu
  platform: linux/amd64
  init: true
  networks: [fenced]
  restart: on-failure:5
  secrets: [{ source: key, uid: "1000", gid: "1000", mode: 0400 }]

services:
  learner:
    <<: *common
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
    # Started again, `serve` goes on from the last checkpoint in --out.
    command:
      [serve, "${AGENT:-dqn}", "${TASK:-CartPole-v1}", --port, "4000", --key, /run/secrets/key,
       --actors, "0", --out, "/runs/${RUN:-run}"]
    volumes: [runs:/runs]
    stop_grace_period: 2m
  actor:
    <<: *common
    # The image is the one that the learner's service builds.
    pull_policy: never
    depends_on: [learner]
    command: [join, "learner:4000", --key, /run/secrets/key, --actors, "1"]
    deploy: { replicas: 2 }

networks:
  # The containers need only each other.
  fenced: { internal: true }

secrets:
  # A secret from a file would keep that file's owner and mode, and user 1000 might not be able to read it.
  key: { environment: REPERTORY_KEY }

volumes:
  runs: {}
