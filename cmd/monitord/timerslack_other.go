//go:build !linux

package main

func increaseTimerSlack() {}
