model: [resnet18, mobilenetv2]
target: [host, rk3399]
rounds: 9
